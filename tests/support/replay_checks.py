"""A replay buffer's right answers, from a plain list of what was added. For any device."""

import numpy as np
import pytest
import torch

from fastrl import ReplayBuffer

from support.toy_envs import same_tensors


class Journal:
    """Each transition's action is its number in `added`, and its observations are unique."""

    def __init__(self, rng, device="cpu"):
        self.rng, self.envs = rng, int(rng.integers(1, 5))
        self.share, self.width = int(rng.choice([1, 2, 5, 23])), int(rng.choice([1, 3, 9]))
        dtype = [torch.float32, torch.int16, torch.float64][rng.integers(3)]
        self.fields = {"actions": ((), torch.int64), "observations": ((self.width,), dtype)}
        self.buffer = ReplayBuffer(self.share * self.envs, self.envs, self.fields, device=device)
        self.added, self.of_env = [], [[] for _ in range(self.envs)]
        self.now, self.unused = np.arange(self.envs), self.envs

    def fresh(self):
        self.unused += self.envs
        return self.unused + np.arange(self.envs)

    def add(self):
        terminated, truncated, jumps, skips = self.rng.random((4, self.envs)) < 0.12
        following, rewards = self.fresh(), self.rng.standard_normal(self.envs)
        numbers = np.zeros(self.envs, np.int64)
        for env in np.flatnonzero(~skips):
            numbers[env] = len(self.added)
            self.of_env[env].append(len(self.added))
            self.added.append(
                (env, self.now[env], following[env], rewards[env], terminated[env], truncated[env])
            )
        self.buffer.add(
            observations=self.now[:, None].repeat(self.width, 1),
            next_observations=following[:, None].repeat(self.width, 1),
            actions=numbers,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            valid=~skips,
        )
        self.now = np.where(
            skips, self.now, np.where(terminated | truncated | jumps, self.fresh(), following)
        )

    def kept(self):
        return {number for numbers in self.of_env for number in numbers[-self.share :]}

    def after(self, number):
        numbers = self.of_env[self.added[number][0]]
        return next(iter(numbers[numbers.index(number) + 1 :]), None)

    def expected(self, number, n_steps, gamma):
        observation, total = self.added[number][1], 0
        for k in range(n_steps):
            _, _, following, reward, terminated, truncated = self.added[number]
            total, number = total + gamma**k * reward, self.after(number)
            continues = (
                not (terminated or truncated or number is None)
                and self.added[number][1] == following
            )
            if not continues:
                break
        return {
            "observations": [observation] * self.width,
            "next_observations": [following] * self.width,
            "rewards": pytest.approx(total, abs=1e-5),
            "discounts": pytest.approx(gamma ** (k + 1) * (not terminated)),
            "terminated": terminated,
            "truncated": truncated,
            "continues": continues,
        }

    def check(self):
        assert len(self.buffer) == len(self.kept())
        if not self.kept():
            return
        n_steps, length = (int(self.rng.choice([1, 3, 40])), int(self.rng.choice([1, 4])))
        tables = self.buffer.sample(12, n_steps=n_steps, gamma=0.9, length=length)
        tables = {name: table.transpose(0, 1).tolist() for name, table in tables.items()}
        for column, numbers in enumerate(tables["actions"]):
            number = numbers[0]
            assert number in self.kept()
            for t in range(length):
                assert tables["valid"][column][t] == (number is not None)
                if number is not None:
                    expected = {"actions": number, **self.expected(number, n_steps, 0.9)}
                    assert {name: tables[name][column][t] for name in expected} == expected
                    number = self.after(number)


def check_random_buffer(rng, device="cpu", steps=60):
    journal = Journal(rng, device)
    for step in range(steps):
        journal.add()
        if step % 9 == 0:
            journal.check()
    state, first = journal.buffer.state_dict(), journal.buffer
    journal.buffer = ReplayBuffer(
        journal.share * journal.envs, journal.envs, journal.fields, device=device
    )
    journal.buffer.load_state_dict(state)
    assert same_tensors(journal.buffer.state_dict(), state)
    assert same_tensors(journal.buffer.sample(9, n_steps=3), first.sample(9, n_steps=3))
    for _ in range(4):
        journal.add()
        journal.check()
