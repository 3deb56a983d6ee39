"""Training that stays on a device. Without a GPU, the same loop runs on CPU tensors."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

import fastrl
from fastrl._collect.cuda import GpuCollector
from fastrl._collect.native_on_gpu import NativeOnGpu

from support import off_policy, on_policy, rich_envs
from support.cuda_emulator import on_the_host, standing_in
from support.internals import backend_of, collector_envs_of, collector_of, snapshot_of
from support.on_device import SMALL, assert_same_outcome, make, on_host, outcome
from support.on_policy import NORMALIZED
from support.toy_envs import Counter, same_tensors


def uneven(mode):
    makers = [
        partial(Counter, n, ending, offset=n)
        for n, ending in ((1, "both"), (3, "truncated"), (5, "terminated"))
    ]
    return SyncVectorEnv(makers, autoreset_mode=mode)


CASES = {
    "categorical": (lambda: "CartPole-v1", {**NORMALIZED, "n_envs": 5, "max_episode_steps": 12}),
    "gaussian": (lambda: "Pendulum-v1", {"max_episode_steps": 9, "clip_range_vf": 0.1}),
    "many episodes": (lambda: "MountainCar-v0", {"n_envs": 20, "max_episode_steps": 2}),
    "host environments": (
        lambda: "Pendulum-v1",
        {"env_backend": "gymnasium", "frame_stack": 2, "max_episode_steps": 9},
    ),
    "rows that only reset": (partial(uneven, AutoresetMode.NEXT_STEP), NORMALIZED),
    "parts, masks and vector rewards": (
        lambda: partial(rich_envs.everything, rich_envs.VECTOR),
        {"central_critic": True, **NORMALIZED},
    ),
    "masks on the fused kernels": (
        lambda: partial(rich_envs.Rich, rich_envs.VECTOR, Discrete(5), masks="key", state="key"),
        {"central_critic": True, **NORMALIZED},
    ),
    "images and an RNN": (
        lambda: partial(rich_envs.Rich, rich_envs.IMAGE),
        {"rnn": "gru", "rnn_size": 4, "n_envs": 2},
    ),
    "several agents": (
        lambda: rich_envs.Race,
        {"central_critic": True, "critic_sees_actions": True},
    ),
    "kl stop": (lambda: "CartPole-v1", {"target_kl": 1e-4, "desired_kl": 1e-3, "n_epochs": 12}),
    "recomputed advantages": (
        lambda: "Pendulum-v1",
        {**NORMALIZED, "max_episode_steps": 9, "recompute_advantage": True, "n_epochs": 3},
    ),
    "own critic": (
        lambda: "CartPole-v1",
        {"desired_kl": 1e-4, "adapt_every": "epoch", "n_critic_updates": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ppo_learns_the_same_as_on_the_cpu(trainer_gpu, case):
    env, settings = CASES[case]
    agent = make(trainer_gpu, env(), **settings)
    found, collector = outcome(agent), collector_of(agent)
    assert isinstance(collector, GpuCollector)
    is_native = isinstance(env(), str) and case != "host environments"
    assert isinstance(collector_envs_of(agent), NativeOnGpu) == (
        is_native and bool(trainer_gpu.module)
    )
    assert_same_outcome(found, on_host(env(), **settings))
    if "fused" in case and trainer_gpu.module:
        assert agent.backend["update"] == "fused"
    assert case != "kl stop" or 0 < found[0][0]["gradient_steps"] < 12


ON_POLICY_CASES = {
    "a2c": ("CartPole-v1", {"baseline": "linear", "normalize_obs": True, "warmup_episodes": 3}),
    "kl_penalty": (
        "Pendulum-v1",
        {"n_epochs": 4, "kl_penalty_hinge": 1e4, "kl_penalty_target": 1e-5},
    ),
    "ewma": ("CartPole-v1", {"n_epochs": 9, "clip_range": 0.2, "target_kl": 1e-4}),
    "ppg": ("Pendulum-v1", {"std_mode": "state_dependent", "bounds_loss_coef": 1}),
    "trpo": ("Pendulum-v1", {"batch_episodes": 6, "cg_max_steps": 2, "std_mode": "fixed"}),
    "npg": ("CartPole-v1", {"baseline_fit": "both", "cg_max_steps": 2}),
}


@pytest.mark.parametrize("algo", ON_POLICY_CASES)
def test_the_other_on_policy_algorithms_learn_the_same_as_on_the_cpu(trainer_gpu, algo, tmp_path):
    env, settings = ON_POLICY_CASES[algo]
    settings = settings | ({} if algo == "a2c" else {"batch_size": None})
    agent = on_policy.make(algo, env, device=str(trainer_gpu.device), **settings)
    found = outcome(agent)
    with on_the_host():
        assert_same_outcome(found, outcome(on_policy.make(algo, env, device="cpu", **settings)))
    agent.save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent", device=str(trainer_gpu.device))
    torch.testing.assert_close(resumed.learn(1).state_dict(), agent.learn(1).state_dict())


@pytest.mark.parametrize("algo", off_policy.MEMBERS)
def test_off_policy_algorithms_learn_the_same_as_on_the_cpu(trainer_gpu, algo, tmp_path):
    settings = {"normalize_obs": True, "normalize_reward": True, "buffer_size": 30}
    agent = off_policy.make(algo, device=str(trainer_gpu.device), **settings)
    found = outcome(agent, 2)
    agent.save(tmp_path / "agent")
    with on_the_host():
        assert_same_outcome(found, outcome(off_policy.make(algo, device="cpu", **settings), 2))
        moved = fastrl.load(tmp_path / "agent", device="cpu").learn(10).state_dict()
    resumed = fastrl.load(tmp_path / "agent", device=str(trainer_gpu.device)).learn(10)
    assert same_tensors(*map(off_policy.whole_state, (resumed, agent.learn(10))))
    torch.testing.assert_close(moved, agent.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "make_agent",
    [
        partial(on_policy.make, "a2c", sde_sample_freq=5),
        partial(on_policy.make, "a2c", batch_episodes=4, sde_sample_freq=7),
        partial(off_policy.make, "sac", train_freq=5, sde_sample_freq=3),
    ],
)
def test_gsde_explores_as_on_the_cpu(trainer_gpu, make_agent):
    make_agent = partial(make_agent, "Pendulum-v1", use_sde=True)
    found = outcome(make_agent(device=str(trainer_gpu.device)), 2)
    with on_the_host():
        assert_same_outcome(found, outcome(make_agent(device="cpu"), 2))


def test_training_after_each_episode_is_the_same_as_on_the_cpu(trainer_gpu):
    settings = {"n_envs": 1, "train_freq": (1, "episode"), "gradient_steps": 2}
    found = outcome(off_policy.make("td3", device=str(trainer_gpu.device), **settings), 1)
    with on_the_host():
        assert_same_outcome(found, outcome(off_policy.make("td3", device="cpu", **settings), 1))


def test_minibatches_and_a_stop_within_an_epoch(emulated_gpu):
    """On CPU tensors, torch's layers get the CPU's shuffle. The fused update has its own."""
    settings = {"batch_size": 24, "target_kl": 2e-3, "n_epochs": 9, "desired_kl": 1e-3}
    with standing_in(emulated_gpu):
        found = outcome(make(emulated_gpu, "CartPole-v1", net_backend="torch", **settings), 1)
    wanted = outcome(fastrl.PPO("CartPole-v1", **SMALL | settings, device="cpu"), updates=1)
    assert_same_outcome(found, wanted)
    assert 0 < found[0][0]["gradient_steps"] < 54


def test_cartpole_is_solved(real_gpu):
    agent = fastrl.PPO("CartPole-v1", device="cuda", strict=True).learn(102_400)
    assert fastrl.evaluate(agent, episodes=10).mean > 400


def test_checkpoints_resume_exactly_and_move_between_devices(trainer_gpu, tmp_path, caplog):
    settings = {**NORMALIZED, "batch_size": 32, "desired_kl": 0.01, "max_episode_steps": 20}
    device, file = str(trainer_gpu.device), tmp_path / "agent"
    whole = make(trainer_gpu, "Pendulum-v1", **settings).learn(128)
    whole.save(file)
    resumed = fastrl.load(file, device=device).learn(128)
    assert same_tensors(snapshot_of(resumed).tensors, snapshot_of(whole.learn(128)).tensors)

    whole.save(file)
    observations = np.ones((2, 3))
    with on_the_host():
        moved = fastrl.load(file, device="cpu")
        assert backend_of(moved).net == "native"
        answers = moved.predict(observations)[0], moved.value(observations)
        moved.learn(128).save(file)
    np.testing.assert_allclose(answers[0], whole.predict(observations)[0], atol=1e-5)
    np.testing.assert_allclose(answers[1], whole.value(observations), rtol=1e-4)
    back = fastrl.load(file, device=device).learn(128)
    assert back.num_timesteps == back.state_dict()["obs_normalizer.count"] == 512
    assert not caplog.messages


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"reward_scale": 1e38}, "training diverged"), ({"learning_rate": 1e38}, "diverged|NaN")],
)
def test_divergence_is_an_error(trainer_gpu, settings, message):
    agent = make(trainer_gpu, "Pendulum-v1", **settings)
    before = agent.state_dict()
    with pytest.raises(fastrl.FastRLError, match=message):
        agent.learn(1000)
    assert "learning_rate" in settings or same_tensors(before, agent.state_dict())


def test_a_policy_that_is_not_finite_is_named_before_what_follows_from_it(trainer_gpu):
    actor = nn.Linear(3, 1)
    agent = make(trainer_gpu, "Pendulum-v1", actor=actor)
    actor.bias.data.fill_(math.nan)
    with pytest.raises(fastrl.FastRLError, match="policy's outputs"):
        agent.learn(1)
