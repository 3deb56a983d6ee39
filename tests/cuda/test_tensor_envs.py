"""Environments that take and return tensors."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import fastrl

from support.internals import collector_envs_of
from support.on_device import assert_same_outcome, make, on_host, outcome
from support.on_policy import NORMALIZED
from support.toy_envs import Counter, Faulty, Telling, in_turn, replacing, same_tensors


class InTensors(VectorEnv):
    """Takes and returns tensors on a device. `stacks` gives final observations as one tensor."""

    def __init__(self, inner, device, *, stacks=True):
        self._inner, self.device, self._stacks = inner, device, stacks
        self.num_envs, self.metadata = inner.num_envs, {"autoreset_mode": inner.autoreset_mode}
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space

    def reset(self, **arguments):
        return torch.tensor(self._inner.reset(**arguments)[0], device=self.device), {}

    def step(self, actions):
        assert actions.device == self.device
        *arrays, info = self._inner.step(actions.cpu().numpy())
        self.returned = [torch.tensor(array, device=self.device) for array in arrays]
        if self._stacks and "final_obs" in info:
            rows = [x if x is not None else arrays[0][0] for x in info["final_obs"]]
            info["final_obs"] = torch.tensor(np.array(rows), device=self.device)
        return *self.returned, info


def of_kind(kind, mode):
    makers = {
        "counters": [partial(Telling, 3, "truncated"), partial(Telling, 5)],
        "box actions": [partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)] * 2,
        "classes": [partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=4)] * 2,
    }
    return SyncVectorEnv(makers[kind], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["counters", "box actions", "classes"])
def test_environments_that_take_and_return_tensors(trainer_gpu, kind, mode, monkeypatch):
    env = InTensors(of_kind(kind, mode), trainer_gpu.device, stacks=kind != "counters")
    agent = make(trainer_gpu, env)
    if mode is not AutoresetMode.DISABLED:
        monkeypatch.setattr(trainer_gpu, "download", None)
    assert_same_outcome(outcome(agent), on_host(of_kind(kind, mode)))
    assert fastrl.evaluate(agent, env, episodes=2).lengths.max() <= 7
    if kind == "box actions" and mode is AutoresetMode.NEXT_STEP:
        step = collector_envs_of(agent).step(torch.zeros(2, 1, device=env.device))
        assert step.observations.data_ptr() == env.returned[0].data_ptr()


def test_a_cpu_tensor_environment_gets_actions_in_the_type_that_it_takes():
    class TakesArrays(InTensors):
        def step(self, actions):
            return super().step(torch.from_numpy(actions))

    envs = (
        t(of_kind("box actions", "NextStep"), torch.device("cpu")) for t in (InTensors, TakesArrays)
    )
    wanted = on_host(of_kind("box actions", "NextStep"))
    assert all(same_tensors(on_host(env)[1], wanted[1]) for env in envs)


@pytest.mark.parametrize("in_tensors", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (replacing(1, math.inf), "environment 1, step 23: the reward holds inf"),
        (replacing(0, np.array([math.nan])), "environment 1, step 23: the observation holds NaN"),
    ],
)
def test_a_value_that_is_not_finite_is_named_and_changes_nothing(
    trainer_gpu, fault, message, in_tensors
):
    env = SyncVectorEnv([in_turn(Counter(100), Faulty(fault, at=23))] * 2)
    agent = make(
        trainer_gpu, InTensors(env, trainer_gpu.device) if in_tensors else env, **NORMALIZED
    )
    before = agent.learn(32).state_dict()
    with pytest.raises(fastrl.FastRLError, match=message):
        agent.learn(32)
    assert same_tensors(before, agent.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replacing(4, {"final_obs": torch.zeros(1, 1)}), r"final_obs: it is .* \(1, 1\)"),
        (replacing(0, torch.zeros(2, 3)), r"observations: it is .* \(2, 3\)"),
        (replacing(1, torch.zeros(3)), "rewards must be 2 numbers"),
    ],
)
def test_tensors_that_do_not_fit_are_named(trainer_gpu, change, message):
    class Broken(InTensors):
        def step(self, actions):
            return change(super().step(actions))

    with pytest.raises(fastrl.FastRLError, match=message):
        make(trainer_gpu, Broken(of_kind("counters", "SameStep"), trainer_gpu.device)).learn(32)
