"""Retired ids, hints for unknown ones, and ids that only the user's script registers."""

import subprocess
import sys
import threading

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import fastrl
from fastrl import PPO, FastRLError
from fastrl._config.retired_ids import equivalent_ids
from fastrl._envs.registry import resolve

from support.toy_envs import Counter

QUICK = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


def newest(name):
    """ale-py has a Blackjack too, in a namespace."""
    specs = (s for s in gymnasium.registry.values() if s.name == name and s.namespace is None)
    return f"{name}-v{max(spec.version for spec in specs)}"


@pytest.mark.parametrize(
    "retired",
    [
        "Acrobot-v0",
        "BipedalWalkerHardcore-v2",
        "Blackjack-v0",
        "CarRacing-v0",
        "FrozenLake8x8-v0",
        "HalfCheetah-v1",
        "Hopper-v3",
        "Reacher-v2",
        "Taxi-v2",
    ],
)
def test_a_retired_id_becomes_its_newest_version_with_a_warning(retired, caplog):
    successor = newest(retired.partition("-")[0])
    assert resolve(retired, {}) == successor
    assert caplog.messages == [f"Gymnasium has retired {retired}; using {successor} instead"]
    with pytest.raises(FastRLError, match="strict"):
        resolve(retired, {"strict": True})


@pytest.mark.parametrize("env_id", ["CartPole-v0", "Hopper-v4"])
def test_an_old_version_that_still_runs_is_kept(env_id, caplog):
    assert resolve(env_id, {}) == env_id and not caplog.messages


def test_a_package_may_retire_an_id_too(monkeypatch, caplog, tmp_path):
    path = tmp_path / "agent.safetensors"
    with monkeypatch.context() as earlier:
        earlier.setitem(gymnasium.registry, "arm/Reach-v2", EnvSpec("arm/Reach-v2", Counter))
        PPO("arm/Reach-v2", **QUICK).save(path)
    monkeypatch.setitem(gymnasium.registry, "arm/Reach-v3", EnvSpec("arm/Reach-v3", Counter))
    assert fastrl.evaluate(PPO("arm/Reach-v2", **QUICK), episodes=1).mean == 3
    assert caplog.messages == ["arm/Reach-v2 is not registered; using arm/Reach-v3 instead"]
    with pytest.raises(FastRLError, match="pass env='arm/Reach-v3'"):
        fastrl.load(path).learn(8)


def test_a_config_may_name_a_retired_version_but_not_another_that_runs():
    assert equivalent_ids("Hopper-v5") == [f"Hopper-v{n}" for n in (5, 3, 2, 1, 0)]
    assert equivalent_ids("Hopper-v2")[:2] == ["Hopper-v2", "Hopper-v5"]
    assert equivalent_ids("CartPole-v1") == ["CartPole-v1"]


def test_a_robot_that_needs_mujoco_py_is_retired(monkeypatch):
    for env_id, name in (("Arm-v1", "MujocoPyArm"), ("Arm-v2", "MujocoArm")):
        spec = gymnasium.envs.registration.EnvSpec(env_id, f"robots:{name}")
        monkeypatch.setitem(gymnasium.registry, env_id, spec)
    assert resolve("Arm-v1", {}) == "Arm-v2" and "Arm-v1" in equivalent_ids("Arm-v2")


@pytest.mark.parametrize(
    ("env_id", "hint"),
    [
        ("MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-Empty-5x5-v0$"),
        ("Pendulm-v1", r"did you mean Pendulum-v1\?$"),
        ("mine/Warehouse-v3", "type package:Id$"),
    ],
)
def test_an_unknown_id_gets_a_hint_that_fits(env_id, hint, monkeypatch):
    for module in ("minigrid",):
        monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(FastRLError, match=hint):
        resolve(env_id, {})


SCRIPT = """
import threading
import gymnasium, numpy as np, pettingzoo
import fastrl

class Pay(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, amount): self.amount = amount
    def reset(self, seed=None, options=None): return 0, {}
    def step(self, action): return 0, self.amount, True, False, {}

def make():
    amounts = [gymnasium.make(i).unwrapped.amount for i in ("ByClass-v0", "ByName-v0")]
    return Pay(sum(amounts) + pettingzoo.make("parallel", "mine/Team-v0").amount)

gymnasium.register("ByClass-v0", Pay, kwargs={"amount": 1})
gymnasium.register("ByName-v0", "__main__:Pay", kwargs={"amount": 20})
gymnasium.register("Unused-v0", Pay, kwargs={"amount": threading.Lock()})
pettingzoo.register("parallel", "mine/Team-v0", entry_point=Pay, kwargs={"amount": 300})
for env in (make, "ByName-v0"):
    agent = fastrl.PPO(env, n_envs=1, env_workers=1, n_steps=8, batch_size=8, threads=1)
    print(next(agent.iterate(8))["episode_return"])
"""


@pytest.mark.slow
@pytest.mark.usefixtures("scratch_folder")
def test_workers_know_the_ids_that_the_script_registers():
    pytest.importorskip("pettingzoo")
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["321.0", "20.0"], done.stderr


@pytest.mark.slow
def test_an_id_that_cannot_be_sent_to_a_worker_is_named(monkeypatch):
    lock = threading.Lock()
    spec = EnvSpec("Locked-v0", lambda: lock and Counter())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(FastRLError, match=r"cannot send Locked-v0 to a process: .*lock"):
        PPO(lambda: gymnasium.make("Locked-v0"), n_envs=1, env_workers=1, **QUICK)
