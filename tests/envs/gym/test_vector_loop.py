import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fastrl import PPO, FastRLError

from support.internals import collect, collector_of, counters_of
from support.on_policy import NORMALIZED
from support.toy_envs import Counter, Faulty, explode, in_turn, replacing, same_tensors

SHAPES = [(3, "terminated"), (5, "truncated")]


def counters():
    return [Counter(length, ending) for length, ending in SHAPES]


def transitions(rollout, env):
    """(observation, reward, terminated, truncated, bootstrap observation) of the valid steps."""
    buffer = rollout.buffer
    finals = dict(zip(rollout.truncated_indices.tolist(), rollout.final_observations, strict=True))
    names = ("observations", "rewards", "terminated", "truncated")
    return [
        (*(buffer[name].flatten()[row].item() for name in names), float(finals.get(row, -1)))
        for row in rollout.indices.tolist()
        if row % buffer.n_envs == env
    ]


def expected_transitions(length, ending):
    for count in itertools.cycle(range(length)):
        last = count == length - 1
        truncated = last and ending == "truncated"
        yield count, 1, last and not truncated, truncated, length if truncated else -1


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_autoreset_mode_gives_the_same_transitions(mode):
    def make():
        if mode is None:
            return in_turn(*counters())
        return SyncVectorEnv([in_turn(env) for env in counters()], copy=False, autoreset_mode=mode)

    agent = PPO(make(), n_envs=2, n_steps=7, batch_size=None)
    seen = [[], []]
    for _ in range(4):
        rollout = collect(agent)
        for env in range(2):
            seen[env] += transitions(rollout, env)
    for steps, shape in zip(seen, SHAPES, strict=True):
        assert len(steps) >= 21
        assert steps == list(itertools.islice(expected_transitions(*shape), len(steps)))
    assert agent.num_timesteps == sum(map(len, seen))
    assert set(counters_of(agent).recent) == {(3, 3), (5, 5)}


def test_reset_steps_are_in_no_loss_or_statistic():
    class Poisoned(Counter):
        """Only the final observation is large, and only a reset step starts from it."""

        def observe(self):
            return np.array([1e6 * (self.count == self.length)], np.float32)

    envs = SyncVectorEnv([Poisoned] * 2, autoreset_mode=AutoresetMode.NEXT_STEP)
    options = {"normalize_obs": True, "normalize_value": True, "gamma": 0}
    agent = PPO(envs, n_steps=8, batch_size=1, n_epochs=1, **options)
    (report,) = agent.iterate(12)
    assert report["timesteps"] == report["gradient_steps"] == 12
    assert report["episode_length"] == 3
    state = agent.state_dict()
    assert state["obs_normalizer.mean"] == 0 and state["obs_normalizer.count"] == 12
    assert state["value_normalizer.mean"].item() == pytest.approx(1)


def test_a_rollout_of_reset_steps_alone_is_skipped():
    reports = list(PPO(SyncVectorEnv([lambda: Counter(1)]), n_steps=1, batch_size=1).iterate(2))
    assert ["loss" in report for report in reports] == [True, False, True]


@pytest.mark.parametrize("mode", ["vector_entry_point", "async"])
def test_gymnasiums_other_vector_envs(mode):
    envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode=mode)
    try:
        report = next(PPO(envs, n_steps=200).iterate(400))
    finally:
        envs.close()
    assert report["episode_return"] == report["episode_length"] > 8


def test_termination_wins_when_both_flags_are_set():
    class AlwaysLeft(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=4)

        def step(self, action):
            return self.env.step(0)

    env = AlwaysLeft(gymnasium.make("CartPole-v1", max_episode_steps=8))
    agent = PPO(env, n_steps=8, batch_size=8).learn(8)
    buffer = collector_of(agent).buffer
    assert buffer["terminated"][7] and buffer["truncated"][7]
    assert buffer["returns"][7].item() == pytest.approx(1)


def test_what_is_stored_is_what_was_returned_at_the_time():
    class Borrowed(Counter):
        shared = np.zeros(4, np.float64)

        def observe(self):
            self.shared[:] = self.count + self.offset
            return self.shared[::-4]

        def step(self, action):
            observation, reward, *rest = super().step(action)
            action[:] = np.nan
            return observation, np.array([reward]), *rest

    box = spaces.Box(-9, 9, (2,))
    envs = [Borrowed(2, "truncated", offset=offset, action_space=box) for offset in (0, 10)]
    rollout = collect(PPO(in_turn(*envs), n_envs=2, n_steps=3, batch_size=None))
    assert rollout.buffer["observations"][..., 0].tolist() == [[0, 10], [1, 11], [0, 10]]
    assert rollout.final_observations.tolist() == [[2], [12]]
    assert rollout.buffer["actions"].isfinite().all()


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("fault", "length", "message"),
    [
        (replacing(0, np.array([np.nan])), 100, "the observation holds NaN"),
        (replacing(0, np.array([np.nan])), 7, "the observation holds NaN"),
        (replacing(1, np.inf), 100, "the reward holds inf"),
        (replacing(1, -1e39), 100, r"the reward holds -1e\+39"),
    ],
)
def test_what_is_not_finite_is_named_before_anything_changes(vector, fault, length, message):
    envs = [Counter(), Counter(), Faulty(fault, length=length)]
    source = SyncVectorEnv([in_turn(env) for env in envs]) if vector else in_turn(*envs)
    agent = PPO(source, n_envs=3, n_steps=32, **NORMALIZED)
    before = agent.state_dict()
    with pytest.raises(FastRLError, match=f"environment 2, step 7: {message}"):
        agent.learn(96)
    assert same_tensors(agent.state_dict(), before) and agent.num_timesteps == 0
    assert not same_tensors(agent.learn(96).state_dict(), before)


def test_nan_at_reset():
    with pytest.raises(FastRLError, match="environment 0, reset: the observation holds NaN"):
        PPO(Counter(offset=np.nan)).learn(2048)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (replacing(0, np.zeros(2)), r"shape \(2,\), but the space's is \(1,\)"),
        (replacing(0, np.zeros((1, 1))), r"shape \(1, 1\)"),
        (replacing(0, None), "array of numbers"),
        (replacing(0, {"x": 1}), "array of numbers"),
        (replacing(1, [1, 2]), r"reward has shape \(2,\).*reward_space"),
        (replacing(2, np.ones(2)), "it must return"),
        (lambda result: result[:4], "it must return .*terminated, truncated"),
    ],
)
def test_malformed_steps_are_named(fault, message):
    with pytest.raises(FastRLError, match=rf"Faulty, environment 0, step\(\): .*{message}"):
        PPO(Faulty(fault)).learn(2048)


def test_an_exception_in_the_environment_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        PPO(Faulty(explode)).learn(2048)
    assert caught.traceback[-1].name == "explode"


def test_runs_with_neighbouring_seeds_share_no_stream():
    seeds, actions = [], []
    for seed in (0, 1):
        envs = [Counter() for _ in range(4)]
        collect(PPO(in_turn(*envs), n_envs=4, n_steps=64, seed=seed))
        seeds += [env.seeds[0] for env in envs]
        actions += [tuple(env.actions) for env in envs]
    assert len(set(seeds)) == len(set(actions)) == 8


@pytest.mark.parametrize("env", ["Pendulum-v1", lambda: Counter(100), Counter(100)])
def test_the_episode_length_cap_truncates(env):
    rollout = collect(PPO(env, n_envs=1, n_steps=10, batch_size=None, max_episode_steps=4))
    assert rollout.truncated_indices.tolist() == [3, 7]
    assert not torch.any(rollout.buffer["terminated"])


def test_close_closes_only_what_the_agent_made():
    made, given = Counter(), Counter()
    PPO(in_turn(made), n_envs=1).close()
    PPO(given).close()
    assert (made.closed, given.closed) == (True, False)
