"""Agents on a `CompiledEnv`. The same agent on the interpreted version is the reference."""

import copy
import sys
from itertools import islice

import gymnasium
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastrl

from support import launchers, off_policy, on_policy
from support.commands import read_json, train
from support.compiled_envs import Queue, Slider, Switches, assert_same_episodes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_cache", "one_thread")]


def trained(agent, updates=2):
    list(islice(agent.iterate(128 * 10**4), updates))
    return agent.state_dict()


def assert_trains_as_interpreted(make, collector="fused", tolerance=0):
    agent = make()
    assert (agent.backend["env_backend"], agent.backend["collector"]) == ("numba", collector)
    expected = trained(make(env_backend="gymnasium"))
    torch.testing.assert_close(trained(agent), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("env", [Queue, Slider])
@pytest.mark.parametrize("member", ["ppo", "ppg", "a2c", "trpo", "npg"])
def test_on_policy_algorithms(member, env):
    assert_trains_as_interpreted(lambda **backend: on_policy.make(member, env, **backend))


@pytest.mark.parametrize("member", off_policy.MEMBERS)
def test_off_policy_algorithms(member):
    env = Queue if member in ("acer", "dqn", "qrdqn") else Slider
    # The compiled loop scales an action to its bounds in float32, and Python in float64.
    assert_trains_as_interpreted(lambda **b: off_policy.make(member, env, **b), tolerance=1e-5)


@pytest.mark.parametrize(
    ("env", "settings", "collector"),
    [
        (Queue, {"central_critic": True}, "fused"),
        (Queue, {"n_envs": 80, "threads": 2}, "fused"),
        (Queue, {"rnn": "gru", "rnn_size": 4, "frame_stack": 2}, "fused"),
        (Queue, {"net_backend": "torch"}, "python"),
        (Switches, {}, "fused"),
    ],
)
def test_other_paths(env, settings, collector):
    assert_trains_as_interpreted(lambda **b: on_policy.make("ppo", env, **settings, **b), collector)


def test_a_loaded_agent_goes_on_exactly(tmp_path, caplog):
    agent = on_policy.make("ppo", Queue, env_kwargs={"arrivals": 1.7})
    trained(agent)
    agent.save(file := tmp_path / "agent.safetensors")
    torch.testing.assert_close(trained(fastrl.load(file, Queue)), trained(agent), rtol=0, atol=0)
    assert not caplog.messages
    trained(fastrl.load(file, Queue, env_kwargs={"arrivals": 0.5}))
    (message,) = caplog.messages
    assert "episodes restart" in message and "keyword arguments" in message


def test_evaluation_is_the_same_on_both_versions():
    agent = on_policy.make("ppo", Slider, max_episode_steps=None)
    interpreted = fastrl.evaluate(agent, episodes=4)
    compiled = fastrl.evaluate(agent, fastrl.envs.make(Slider, 4), episodes=4)
    np.testing.assert_array_equal(compiled.returns, interpreted.returns)
    assert compiled.lengths.tolist() == [9] * 4


@pytest.mark.parametrize(
    ("registered", "asked", "length"), [(None, None, 9), (4, None, 4), (20, None, 9), (4, 20, 20)]
)
def test_time_limits_of_an_id(registered, asked, length, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Slider-v0", Slider, max_episode_steps=registered)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert_same_episodes(spec.id, steps=22, max_episode_steps=asked)
    agent = on_policy.make("ppo", spec.id, max_episode_steps=asked)
    assert next(agent.iterate(1))["episode_length"] == length


def test_a_batch_can_be_copied_and_refuses_wrong_actions():
    envs = fastrl.envs.make(Slider, 2)
    envs.reset(seed=0)
    for wrong in ([[np.nan], [0]], np.zeros((3, 1)), "left"):
        with pytest.raises(fastrl.FastRLError, match="actions"):
            envs.step(wrong)
    other = copy.deepcopy(envs)
    for _ in range(12):
        np.testing.assert_equal(other.step([[1], [0]]), envs.step([[1], [0]]))


FLAGS = "--env support.compiled_envs:Queue --env-kwargs arrivals=1.5 --n-steps 32 --eval-episodes 2"


def last_weights(run):
    return load_file(f"{run}/checkpoints/last.safetensors")


def test_the_command_line_trains_and_resumes(scratch_folder):
    try:
        flags = f"{FLAGS} --n-envs 2 --eval-freq 64"
        assert train(f"{flags} --total-timesteps 256 --run-dir whole") == 0
        assert train(f"{flags} --total-timesteps 128 --run-dir parts") == 0
        assert train("--resume parts --total-timesteps 256") == 0
    finally:
        gymnasium.registry.pop("Queue", None)
    summary = read_json("parts/summary.json")
    assert (summary["env_backend"], summary["collector"]) == ("numba", "fused")
    torch.testing.assert_close(last_weights("parts"), last_weights("whole"), rtol=0, atol=0)


@pytest.mark.mpi
def test_two_ranks_play_the_episodes_of_one_process(scratch_folder):
    launcher = launchers.mpich()
    flags = f"train {FLAGS} --n-envs 2 --total-timesteps 128 --run-dir run".split()
    result = launchers.launch(
        launcher, [*launcher.ranks(2), sys.executable, "-m", "fastrl", *flags]
    )
    assert result.returncode == 0, result.stderr
    assert read_json("run/summary.json")["env_backend"] == "numba"
    alone = fastrl.PPO(Queue, env_kwargs={"arrivals": 1.5}, n_envs=4, n_steps=32)
    expected = next(alone.iterate(128))["episode_return"]
    assert read_json("run/metrics.jsonl")["episode_return"] == pytest.approx(expected)
