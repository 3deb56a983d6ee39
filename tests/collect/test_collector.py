import os
import signal
import threading

import pytest
import torch

import fastrl
from fastrl import PPO, FastRLError
from fastrl._envs.native.registry import NATIVE_ENVS

from support.internals import collect, collector_of, collects_in_one_call, counters_of, policy_of
from support.toy_envs import same_tensors

SETTINGS = {"preset": False, "n_steps": 140, "max_episode_steps": 75, "net_arch": [16, 9]}


def drives_natively(agent):
    return collects_in_one_call(agent)


def contents(rollout):
    names = ("observations", "actions", "log_probs", "rewards", "terminated", "truncated", "valid")
    others = {n: v for n, v in vars(rollout).items() if isinstance(v, torch.Tensor)}
    return {name: rollout.buffer[name] for name in names} | others


WITH_STATE = [
    {"frame_stack": 3, "obs_differences": 2},
    {"rnn": "lstm", "rnn_size": 5, "frame_stack": 2},
    {"rnn": "gru", "rnn_size": 5, "critic_learning_rate": 1e-3},
]


@pytest.mark.parametrize(
    ("env_id", "state"),
    [*((env_id, {}) for env_id in NATIVE_ENVS), *(("CartPole-v1", each) for each in WITH_STATE)],
    ids=str,
)
def test_it_yields_the_python_drivers_rollout(env_id, state, isa, monkeypatch):
    settings = {**SETTINGS, "n_envs": 19, "normalize_obs": True, "n_epochs": 1, **state}
    native = PPO(env_id, threads=2, **settings)
    monkeypatch.setattr("fastrl._collect.cpu.NativeEnvs", type(None))
    driven = PPO(env_id, threads=1, **settings)
    assert drives_natively(native) and not drives_natively(driven)
    for agent in (native, driven):
        agent.learn(19 * 140)
    assert same_tensors(contents(collect(native)), contents(collect(driven)))
    assert counters_of(native).recent == counters_of(driven).recent
    assert counters_of(native).episodes >= 3 * 19


@pytest.mark.parametrize(
    ("n_envs", "network"),
    [(1, {"activation": "relu"}), (4, {"layer_norm": True}), (7, {"rnn": "gru", "rnn_size": 5})],
)
def test_transposed_weights_give_few_environments_the_same_bits(n_envs, network, isa, monkeypatch):
    settings = SETTINGS | {"n_envs": n_envs, "net_arch": [64, 32], "n_epochs": 1, **network}
    native = PPO("Pendulum-v1", **settings).learn(n_envs * 140)
    monkeypatch.setattr("fastrl._collect.cpu.NativeEnvs", type(None))
    driven = PPO("Pendulum-v1", **settings).learn(n_envs * 140)
    assert drives_natively(native) and not drives_natively(driven)
    assert same_tensors(contents(collect(native)), contents(collect(driven)))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCarContinuous-v0"])
def test_training_natively_is_training_on_gymnasium(env_id):
    ours, theirs = (
        PPO(env_id, env_backend=backend, n_envs=3, **SETTINGS).learn(840).state_dict()
        for backend in ("native", "gymnasium")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_any_thread_count_gives_the_same_bits():
    first, *others = (
        PPO("LunarLander-v3", n_envs=150, n_epochs=1, threads=threads, **SETTINGS).learn(21_000)
        for threads in (1, 2, 5)
    )
    for other in others:
        assert same_tensors(first.state_dict(), other.state_dict())
        assert counters_of(first).recent == counters_of(other).recent


def test_a_native_vector_env_gets_it_too():
    envs = fastrl.envs.make("Pendulum-v1", 4, max_episode_steps=75)
    given = PPO(envs, preset=False, n_steps=140, net_arch=[16, 9]).learn(560)
    by_id = PPO("Pendulum-v1", n_envs=4, **SETTINGS).learn(560)
    assert drives_natively(given) and same_tensors(given.state_dict(), by_id.state_dict())
    assert fastrl.evaluate(given, episodes=6).lengths.tolist() == [75] * 6


def test_values_that_are_not_finite_are_named():
    agent = PPO("Pendulum-v1", env_kwargs={"g": 1e38, "max_speed": 1e29})
    before = agent.state_dict()
    with pytest.raises(FastRLError, match=r"Pendulum-v1, environment 0, step 2: the reward holds"):
        agent.learn(1)
    assert same_tensors(before, agent.state_dict())
    agent = PPO("CartPole-v1")
    policy_of(agent).actor.parameters.fill_(torch.nan)
    with pytest.raises(FastRLError, match="policy's outputs hold NaN"):
        agent.learn(1)


@pytest.mark.parametrize("threads", [1, 2])
def test_other_threads_run_during_a_rollout_and_ctrl_c_ends_it(threads):
    """The rollout would take minutes. The other thread signals once it finds the copies in use."""
    envs = fastrl.envs.make("CartPole-v1", 48)
    envs.reset(seed=0)
    agent = PPO(envs, preset=False, n_steps=50_000, net_arch=[1024, 1024], threads=threads)
    refusals = []

    def interrupt():
        valid = collector_of(agent).buffer["valid"]
        while not valid[0, 0]:
            pass
        try:
            envs.step([0] * 48)
        except FastRLError as error:
            refusals.append(str(error))
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    other = threading.Thread(target=interrupt)
    other.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            collect(agent)
    finally:
        other.join()
        signal.signal(signal.SIGINT, before)
    assert refusals == ["these environments are in use by another thread"]
    assert agent.num_timesteps == 0 and not collector_of(agent).buffer["valid"][-1].any()
