"""Training that stays on a device. Without a GPU, the same loop runs on CPU tensors."""

import math
from collections import Counter as Tally
from functools import partial
from itertools import islice

import family
import gymnasium
import numpy as np
import off_policy
import pytest
import torch
import worlds
from commands import untimed
from emulation import on_the_host, standing_in
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from torch import nn
from toys import Counter, Faulty, Telling, in_turn, replacing, same_tensors

import fastrl
from fastrl import _backends
from fastrl._collect.device import DeviceCollector
from fastrl._envs.native_on_gpu import NativeOnGpu
from fastrl._gpu.device import Gpu
from fastrl._settings.ppo import PPOSettings
from fastrl._settings.presets import find_preset

SMALL = {"preset": False, "n_steps": 16, "n_epochs": 2, "net_arch": [8], "learning_rate": 3e-3}
NORMALIZED = dict.fromkeys(("normalize_obs", "normalize_reward", "normalize_value"), True)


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
        lambda: partial(worlds.everything, worlds.VECTOR),
        {"central_critic": True, **NORMALIZED},
    ),
    "images and memory": (
        lambda: partial(worlds.Rich, worlds.IMAGE),
        {"rnn": "gru", "rnn_size": 4, "n_envs": 2},
    ),
    "several agents": (lambda: worlds.Race, {"central_critic": True, "critic_sees_actions": True}),
    "kl stop": (lambda: "CartPole-v1", {"target_kl": 1e-4, "desired_kl": 1e-3, "n_epochs": 12}),
    "own critic": (
        lambda: "CartPole-v1",
        {"desired_kl": 1e-4, "adapt_every": "epoch", "n_critic_updates": 3},
    ),
}


def make(gpu, env, **settings):
    return fastrl.PPO(env, **SMALL | {"batch_size": None, "device": str(gpu.device)} | settings)


class Listener(fastrl.Callback):
    def __init__(self):
        self.episodes = []

    def on_episode_end(self, run, episode):
        self.episodes.append(episode)


def outcome(agent, updates=3):
    listener = Listener()
    reports = [untimed(report) for report in islice(agent.iterate(1e9, listener), updates)]
    return reports, agent.state_dict(), listener.episodes


def assert_same_outcome(found, wanted):
    for report, other in zip(found[0], wanted[0], strict=True):
        assert {n: v for n, v in report.items() if v is not None} == pytest.approx(
            {n: v for n, v in other.items() if v is not None}, rel=2e-3, abs=1e-4
        )
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-3, atol=1e-4)
    for episode, other in zip(found[2], wanted[2], strict=True):
        assert vars(episode) == vars(other) | {
            "total_reward": pytest.approx(other.total_reward, 1e-3)
        }


def on_host(env, **settings):
    with on_the_host():
        return outcome(fastrl.PPO(env, **SMALL | {"batch_size": None, "device": "cpu"} | settings))


@pytest.mark.parametrize("case", CASES)
def test_it_learns_what_the_native_path_does(trainer_gpu, case):
    env, settings = CASES[case]
    agent = make(trainer_gpu, env(), **settings)
    found, collector = outcome(agent), agent._trainer.state.collector
    assert isinstance(collector, DeviceCollector)
    is_native = isinstance(env(), str) and case != "host environments"
    assert isinstance(collector._source, NativeOnGpu) == (is_native and bool(trainer_gpu.module))
    assert_same_outcome(found, on_host(env(), **settings))
    assert case != "kl stop" or 0 < found[0][0]["gradient_steps"] < 12


FAMILY_CASES = {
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


@pytest.mark.parametrize("member", FAMILY_CASES)
def test_so_do_the_other_algorithms(trainer_gpu, member, tmp_path):
    env, settings = FAMILY_CASES[member]
    settings = settings | ({} if member == "a2c" else {"batch_size": None})
    agent = family.make(member, env, device=str(trainer_gpu.device), **settings)
    found = outcome(agent)
    with on_the_host():
        assert_same_outcome(found, outcome(family.make(member, env, device="cpu", **settings)))
    agent.save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent", device=str(trainer_gpu.device))
    torch.testing.assert_close(resumed.learn(1).state_dict(), agent.learn(1).state_dict())


@pytest.mark.parametrize("member", ["a2c", "kl_penalty", "ewma"])
def test_ppos_relatives_wait_no_more_than_it_does(member, monkeypatch):
    meta = torch.device("meta")
    monkeypatch.setattr(_backends, "_asked_device", lambda *_: meta)
    with standing_in(Waits(meta, None)) as gpu:
        family.make(member, "Pendulum-v1", n_envs=2, n_steps=16, device="cuda").learn(60)
    assert gpu.waits["read"] == 2 * 2


@pytest.mark.parametrize("member", off_policy.MEMBERS)
def test_so_do_the_off_policy_ones(trainer_gpu, member, tmp_path):
    settings = {"normalize_obs": True, "normalize_reward": True, "buffer_size": 30}
    agent = off_policy.make(member, device=str(trainer_gpu.device), **settings)
    found = outcome(agent, 2)
    agent.save(tmp_path / "agent")
    with on_the_host():
        assert_same_outcome(found, outcome(off_policy.make(member, device="cpu", **settings), 2))
        moved = fastrl.load(tmp_path / "agent", device="cpu").learn(10).state_dict()
    resumed = fastrl.load(tmp_path / "agent", device=str(trainer_gpu.device)).learn(10)
    assert same_tensors(*map(off_policy.whole_state, (resumed, agent.learn(10))))
    torch.testing.assert_close(moved, agent.state_dict(), rtol=1e-3, atol=1e-4)


def test_minibatches_and_a_stop_within_an_epoch(emulated_gpu):
    settings = {"batch_size": 24, "target_kl": 2e-3, "n_epochs": 9, "desired_kl": 1e-3}
    with standing_in(emulated_gpu):
        found = outcome(make(emulated_gpu, "CartPole-v1", **settings), updates=1)
    wanted = outcome(fastrl.PPO("CartPole-v1", **SMALL | settings, device="cpu"), updates=1)
    assert_same_outcome(found, wanted)
    assert 0 < found[0][0]["gradient_steps"] < 54


def test_cartpole_is_solved(real_gpu):
    agent = fastrl.PPO("CartPole-v1", device="cuda", strict=True).learn(102_400)
    assert fastrl.evaluate(agent, episodes=10).mean > 400


class Waits(Gpu):
    """Counts them. The meta device has no values, so there it makes some up."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waits = Tally()

    def read(self, tensor):
        self.waits["read"] += 1
        if not tensor.is_meta:
            return super().read(tensor)
        return np.concatenate([[1, 30, 2, 1], np.ones(len(tensor) - 4)])

    def download(self, tensor, pinned):
        self.waits["download"] += 1
        if not tensor.is_meta:
            super().download(tensor, pinned)


EVERYTHING = {
    **NORMALIZED,
    "batch_size": 8,
    "target_kl": 0.1,
    "desired_kl": 0.01,
    "n_critic_updates": 2,
}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_an_update_waits_twice_however_long_it_is(emulated, env):
    with standing_in(Waits(torch.device("cpu"), emulated)) as gpu:
        make(gpu, env, n_envs=2, **EVERYTHING).learn(3 * 32)
    assert gpu.waits == {"read": 2 * 3}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_every_tensor_is_on_the_device_and_nothing_else_reads_one(env, monkeypatch):
    """On the meta device, reading a value or mixing in a CPU tensor is an error."""
    meta = torch.device("meta")
    monkeypatch.setattr(_backends, "_asked_device", lambda *_: meta)
    with standing_in(Waits(meta, None)) as gpu:
        agent = fastrl.PPO(
            env, **SMALL, **EVERYTHING, n_envs=2, device="cuda", reward_clip=1
        ).learn(60)
    assert gpu.waits == {"read": 2 * 2, "download": 2 * 16}
    trainer = agent._trainer
    tensors = trainer.tensors() | trainer.state.collector._buffer._fields
    assert {name for name, tensor in tensors.items() if not tensor.is_meta} == {
        "algorithm.shuffles"
    }


def test_torch_sees_no_other_wait(real_gpu, monkeypatch):
    agent = make(real_gpu, "CartPole-v1", n_envs=2, max_episode_steps=5, **EVERYTHING).learn(32)

    def read(tensor):
        torch.cuda.set_sync_debug_mode("default")
        values = tensor.cpu().numpy()
        torch.cuda.set_sync_debug_mode("error")
        return values

    monkeypatch.setattr(real_gpu, "read", read)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert agent.learn(64).num_timesteps == 96
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_checkpoints_resume_exactly_and_move_between_devices(trainer_gpu, tmp_path, caplog):
    settings = {**NORMALIZED, "batch_size": 32, "desired_kl": 0.01, "max_episode_steps": 20}
    device, file = str(trainer_gpu.device), tmp_path / "agent"
    whole = make(trainer_gpu, "Pendulum-v1", **settings).learn(128)
    whole.save(file)
    resumed = fastrl.load(file, device=device).learn(128)
    assert same_tensors(resumed._snapshot().tensors, whole.learn(128)._snapshot().tensors)

    whole.save(file)
    observations = np.ones((2, 3))
    with on_the_host():
        moved = fastrl.load(file, device="cpu")
        assert moved._backends.net == "native"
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
        step = agent._trainer.state.collector._source.step(torch.zeros(2, 1, device=env.device))
        assert step.observations.data_ptr() == env.returned[0].data_ptr()


def test_on_the_cpu_such_an_environment_gets_the_actions_that_it_takes():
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
        (replacing(4, {}), 'info\\["final_obs"\\] is missing'),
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


@pytest.mark.parametrize(
    ("settings", "needs", "device", "reason"),
    [
        ({}, {}, "cpu", "small network on few environments"),
        ({"n_envs": 16384, "batch_size": 64}, {}, "cpu", "small network"),
        ({"n_envs": 16384, "batch_size": 65536}, {}, "cuda", "faster than the CPU"),
        ({"net_arch": (1024, 1024), "batch_size": 512}, {}, "cuda", "faster than the CPU"),
        ({}, {"autograd": "your own modules"}, "cuda", "torch"),
        ({}, {"envs_gpu": "cuda:1"}, "cuda:1", "environments are there"),
    ],
)
def test_auto_beside_a_gpu(monkeypatch, settings, needs, device, reason):
    monkeypatch.setattr(_backends, "why_no_gpu", lambda index=0: None)
    chosen = _backends.choose_backends(
        PPOSettings(threads=8, **settings), _backends.Needs(8, **needs)
    )
    assert str(chosen.device) == device and reason in chosen.device_reason


@pytest.mark.parametrize(
    ("given", "batch"), [({}, 256), ({"n_envs": 4}, 256), ({"n_envs": 16384}, 131_072)]
)
def test_a_presets_minibatch_grows_with_the_environments_on_a_gpu(given, batch):
    assert find_preset("ppo", "CartPole-v1", given, on_gpu=True).settings["batch_size"] == batch
