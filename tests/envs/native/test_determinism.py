"""An instance's episodes depend on its seed and its actions, and on nothing else."""

import numpy as np
import pytest

import fastrl
from fastrl._envs.native.registry import NATIVE_ENVS
from fastrl._utils.extension import core


def actions_for(env_id, steps, count):
    space = fastrl.envs.make(env_id, count).action_space
    space.seed(0)
    return np.array([space.sample() for _ in range(steps)])


def play(env_id, actions, first_seed=0, threads=1):
    envs = fastrl.envs.make(env_id, actions.shape[1], "native", threads=threads)
    envs.reset(seed=first_seed)
    return np.array([np.column_stack(envs.step(batch)[:4]) for batch in actions])


@pytest.mark.parametrize("env_id", NATIVE_ENVS)
def test_instruction_set_threads_and_neighbours_change_nothing(env_id, isa):
    actions = actions_for(env_id, 130, 70)
    found = play(env_id, actions, threads=3)
    core.select_isa(core.available_isas()[0])
    for first, last in ((0, 3), (37, 38), (59, 70)):
        assert np.array_equal(found[:, first:last], play(env_id, actions[:, first:last], first))
