"""Prioritised replay, against float64 sums over a plain list of transitions."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import fastrl
from fastrl._buffers.priorities import EPSILON, PrioritizedBatch, TorchPriorities, TreePriorities
from fastrl._buffers.replay_io import export, restore
from fastrl._buffers.ring import Copy, Drawn, Ring, Steps
from fastrl._buffers.rollout import CPU
from fastrl._utils.extension import core
from fastrl._utils.state_dict import StateDict
from fastrl.ops._device import Gpu

from support.cuda_emulator import standing_in
from support.internals import replay_sampler_of, settings_of
from support.off_policy import make, replay_of, whole_state
from support.toy_envs import same_tensors

ALPHA = 0.7
both = pytest.mark.parametrize("kind", [TreePriorities, TorchPriorities])


class Buffer:
    """A transition's observation is its number. `expected` has the priorities of those kept."""

    def __init__(self, kind, envs=3, share=7, slack=2, batch=32):
        self.ring = Ring(envs * share, envs, {"observations": ((1,), torch.int64)}, CPU, slack)
        self.priorities, self.rng = kind(self.ring, ALPHA), np.random.default_rng(0)
        self.batch, self.errors = PrioritizedBatch.around(torch.zeros(batch)), torch.zeros(2, batch)
        self._numbers = torch.zeros(batch, 1, dtype=torch.int64)
        copies = [Copy("observations", self._numbers)]
        self._take = self.ring.bind_draw(
            Drawn.empty(1, batch, CPU), copies, 1, 0, self.batch.choices
        )
        self._choose = self.priorities.bind_draw(self.batch, 5)
        self._update = self.priorities.bind_update(self.batch, self.errors)
        self.of_env, self.expected, self.largest, self.added = [[] for _ in range(envs)], {}, 1, 0

    def add(self, steps):
        ring = self.ring
        numbers = self.added + torch.arange(steps * ring.envs).view(steps, ring.envs, 1)
        valid = torch.from_numpy(self.rng.random((steps, ring.envs)) < 0.8)
        ends, rewards = torch.zeros_like(valid), torch.zeros(valid.shape)
        following = numbers + ring.envs
        ring.bind_add(Steps({"observations": numbers}, following, rewards, ends, ends, valid))()
        self.priorities.add_new(steps)
        self.added += numbers.numel()
        for number in numbers[valid].flatten().tolist():
            kept = self.of_env[number % ring.envs]
            kept.append(number)
            self.expected[number] = self.largest
            if len(kept) > ring.capacity:
                del self.expected[kept.pop(0)]

    def draw(self, step, beta=1.0):
        self._choose(step, beta)
        self._take(step, (1, 0, 1, 1))
        return self._numbers.flatten().tolist()

    def learn(self, step):
        numbers, found = self.draw(step), {}
        scales = 10 ** self.rng.uniform(-2, 0.5, len(numbers))
        self.errors.copy_(torch.from_numpy(self.rng.standard_normal(self.errors.shape) * scales))
        self._update()
        for number, errors in zip(numbers, self.errors.double().T, strict=True):
            priority = (float(errors.abs().mean()) + EPSILON) ** ALPHA
            found[number] = max(found.get(number, 0), priority)
        self.expected |= found
        self.largest = max(self.largest, *found.values())

    def train(self, iterations=20):
        for step in range(iterations):
            self.add(int(self.rng.integers(3, 10)))
            self.learn(step)
        return self

    def saved(self):
        parts = export(self.ring, self.ring.counts), self.priorities.export()
        return [{name: tensor.whole() for name, tensor in part.items()} for part in parts]

    def load(self, transitions, priorities):
        self.priorities.restore(priorities, restore(self.ring, transitions))
        return self

    def stored_priorities(self):
        transitions, priorities = self.saved()
        numbers = transitions["observations"].flatten().tolist()
        return dict(zip(numbers, priorities["priorities"].tolist(), strict=True))


@both
@pytest.mark.parametrize(("envs", "share"), [(1, 1), (3, 7), (2, 37), (5, 200)])
def test_draws_and_weights_follow_the_priorities(kind, envs, share):
    buffer = Buffer(kind, envs, share).train()
    assert buffer.stored_priorities() == pytest.approx(buffer.expected, rel=1e-5)
    numbers, priorities = list(buffer.expected), np.array(list(buffer.expected.values()))
    probabilities = dict(zip(numbers, priorities / priorities.sum(), strict=True))
    counts = dict.fromkeys(numbers, 0)
    for step in range(150):
        beta = step / 149
        drawn = buffer.draw(step, beta)
        weights = np.array([len(numbers) * probabilities[number] for number in drawn]) ** -beta
        np.testing.assert_allclose(buffer.batch.weights, weights / weights.max(), rtol=1e-5)
        for number in drawn:
            counts[number] += 1
    means = 150 * 32 * priorities / priorities.sum()
    chi_square = ((np.array(list(counts.values())) - means) ** 2 / means).sum()
    assert chi_square < len(numbers) + 4 * (2 * len(numbers)) ** 0.5


@both
def test_errors_that_are_zero_or_not_finite_leave_every_transition_drawable(kind):
    buffer = Buffer(kind).train()
    for value in (0, np.nan, np.inf):
        buffer.draw(0)
        buffer.errors.fill_(value)
        buffer._update()
        assert all(0 < priority < np.inf for priority in buffer.stored_priorities().values())
        assert set(buffer.draw(1)) <= set(buffer.expected)
        assert ((buffer.batch.weights > 0) & (buffer.batch.weights <= 1)).all()


@both
def test_a_loaded_buffer_draws_what_the_saved_one_would(kind):
    first = Buffer(kind).train()
    second = Buffer(kind, slack=5).load(*first.saved())
    second.added, second.rng, first.rng = first.added, *map(np.random.default_rng, (1, 1))
    for step in range(10):
        for buffer in (first, second):
            buffer.add(1)
            buffer.learn(step)
        assert first.draw(step) == second.draw(step)
        assert first.batch.weights.equal(second.batch.weights)


@both
@pytest.mark.parametrize(("envs", "share"), [(3, 4), (3, 50), (2, 20), (5, 2)])
def test_transitions_keep_their_priorities_in_a_buffer_of_another_shape(kind, envs, share):
    first = Buffer(TreePriorities).train()
    second = Buffer(kind, envs, share).load(*first.saved())
    kept = second.stored_priorities()
    assert len(kept) == min(envs * share, 21)
    assert kept.items() <= first.stored_priorities().items()
    drawn = second.draw(0)
    weights = 1 / np.array([kept[number] for number in drawn])
    np.testing.assert_allclose(second.batch.weights, weights / weights.max(), rtol=1e-5)


@pytest.mark.parametrize("name", ["priorities", "priority_phases", "largest_priority"])
def test_damaged_priorities_are_refused(name):
    transitions, priorities = Buffer(TreePriorities).train(3).saved()
    for damaged in (priorities[name] * torch.nan, priorities[name][None]):
        with pytest.raises(fastrl.FastRLError, match=f"damaged in its {name}"):
            Buffer(TreePriorities).load(transitions, priorities | {name: damaged})
    del priorities[name]
    with pytest.raises(fastrl.FastRLError, match=f"has no {name}"):
        Buffer(TreePriorities).load(transitions, priorities)


def test_the_bindings_check_their_arguments():
    buffer = Buffer(TreePriorities)
    tree, (leaves, choices, weights) = buffer.priorities._tree, buffer.batch
    phases, seen = (torch.zeros(3, dtype=torch.int64) for _ in range(2))
    too_few, largest = torch.zeros(21, dtype=torch.float64), torch.ones((), dtype=torch.float64)
    for call in (
        lambda: core.PriorityTree(buffer.ring.state, 7, too_few, phases, seen, largest),
        lambda: buffer.draw(0),
        lambda: core.PriorityDraw(tree, 0, leaves, choices, weights[1:]),
        lambda: core.PriorityDraw(tree, 0, leaves, leaves, weights),
        lambda: core.PriorityUpdate(tree, leaves, buffer.errors.double(), 1, 0),
        lambda: core.PriorityUpdate(tree, leaves + 21, buffer.errors, 1, 0).run(),
    ):
        with pytest.raises(fastrl.FastRLError):
            call()


def prioritized(**settings):
    return make("sac", prioritized_replay=True, total_timesteps=160, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "like a gpu"])
def test_an_agent_resumes_exactly_with_n_step_returns(device, tmp_path):
    settings = {"n_steps": 3, "train_freq": 5}
    with nullcontext() if device == "cpu" else standing_in(Gpu(CPU, None)):
        prioritized(**settings).learn(100).save(tmp_path / "agent")
        resumed = fastrl.load(tmp_path / "agent").learn(60)
        assert same_tensors(whole_state(resumed), whole_state(prioritized(**settings).learn(160)))
        assert len(replay_of(resumed)["priorities"].unique()) > 20


def test_a_snapshot_keeps_the_priorities_of_its_time():
    agent = prioritized().learn(100)
    expected, snapshot = replay_of(agent), replay_sampler_of(agent).snapshot()
    agent.learn(20)
    assert same_tensors({name: tensor.whole() for name, tensor in snapshot().items()}, expected)


def test_uniform_and_prioritised_replay_load_each_others_buffers():
    uniform, weighted = make("sac").learn(60), prioritized().learn(80)
    stored = replay_of(uniform), replay_of(weighted)
    replay_sampler_of(weighted).load_state_dict(StateDict(per_rank=stored[0]))
    assert replay_of(weighted)["priorities"].tolist() == [1] * 50
    replay_sampler_of(uniform).load_state_dict(StateDict(per_rank=stored[1]))
    assert replay_of(uniform)["observations"].equal(stored[1]["observations"])


def test_beta_rises_to_one_unless_it_is_given():
    agent = prioritized()
    betas = [replay_sampler_of(agent)._beta for _ in agent.iterate(160)]
    assert betas == pytest.approx([0.4 + 0.6 * (t - 2) / 160 for t in range(20, 161, 20)])
    assert replay_sampler_of(prioritized(prioritized_replay_beta=0.5).learn(20))._beta == 0.5
    assert settings_of(make("sac")).prioritized_replay_beta is None
