import os
import sys
import threading
import traceback

import gymnasium
import numpy as np
import pytest

from fastrl import PPO, FastRLError

from support.internals import worker_processes_of
from support.toy_envs import Counter, Faulty, explode, replacing, same_tensors

pytestmark = pytest.mark.slow


def processes(agent):
    return worker_processes_of(agent)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_workers_give_the_same_run_and_end_with_it(env):
    options = {"n_envs": 5, "n_steps": 64, "max_episode_steps": 15}
    agent = PPO(env, env_workers=2, **options).learn(640)
    assert same_tensors(agent.state_dict(), PPO(env, **options).learn(640).state_dict())
    started = processes(agent)
    agent.close()
    assert [process.poll() for process in started] == [0, 0]


def test_an_id_registered_only_here_reaches_workers_that_load_neither_torch_nor_mpi():
    class Lean(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, len({"torch", "mpi4py"} & sys.modules.keys()), True, False, {}

    gymnasium.register("Lean-v0", entry_point=Lean)
    agent = PPO("Lean-v0", n_envs=1, n_steps=64, env_workers=1)
    assert next(agent.iterate(64))["episode_return"] == 0
    (process,) = processes(agent)
    del agent
    assert process.poll() == 0


def test_an_exception_arrives_with_its_type_and_traceback():
    agent = PPO(lambda: Faulty(explode), n_envs=2, env_workers=2)
    with pytest.raises(ZeroDivisionError, match="the simulator broke") as caught:
        agent.learn(2048)
    assert "in explode" in "".join(traceback.format_exception(caught.value))


def test_nan_from_a_worker_is_named():
    agent = PPO(lambda: Faulty(replacing(1, np.nan)), n_envs=1, env_workers=1)
    with pytest.raises(FastRLError, match="environment 0, step 7: the reward holds NaN"):
        agent.learn(2048)


def test_a_worker_that_dies_is_an_error_and_training_can_go_on():
    agent = PPO(Counter, n_envs=4, n_steps=16, env_workers=2).learn(64)
    processes(agent)[1].kill()
    with pytest.raises(FastRLError, match=r"environments 2 to 3 .* died with status -9"):
        agent.learn(64)
    assert agent.learn(64).num_timesteps == 128


def test_a_worker_that_exits_inside_a_step():
    agent = PPO(lambda: Faulty(lambda result: os._exit(3)), n_envs=1, env_workers=1)
    with pytest.raises(FastRLError, match="died with status 3"):
        agent.learn(2048)


def test_a_function_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(FastRLError, match="cannot send"):
        PPO(lambda: Counter(lock and 3), env_workers=1)
