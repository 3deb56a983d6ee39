import dataclasses
import sys

import gymnasium
import pytest

import fastrl
from fastrl import PPO, FastRLError
from fastrl._cli.main import main
from fastrl._envs.factory import EnvRequest
from fastrl._envs.gym.sync import SyncVecEnv

from support.internals import env_factory_of, policy_of
from support.toy_envs import Counter


@pytest.mark.parametrize(
    ("env", "settings", "backend", "reason"),
    [
        ("Acrobot-v1", {}, "native", "tested against Gymnasium's"),
        ("Pendulum-v1", {"env_kwargs": {"g": 9.81, "render_mode": None}}, "native", "C++"),
        ("CartPole-v1", {"net_backend": "torch"}, "native", "C++"),
        ("CartPole-v1", {"env_backend": "gymnasium"}, "gymnasium", "as asked"),
        ("CartPole-v1", {"env_kwargs": {"render_mode": "rgb_array"}}, "gymnasium", "render_mode"),
        ("CartPole-v1", {"env_workers": 1}, "gymnasium", "env_workers"),
        ("FrozenLake-v1", {}, "gymnasium", "no native version"),
        (lambda: gymnasium.make("CartPole-v1"), {}, "gymnasium", "ready-made"),
    ],
)
def test_which_backend_is_chosen_and_why(env, settings, backend, reason):
    agent = PPO(env, n_envs=2, n_steps=32, batch_size=64, **settings).learn(64)
    agent.close()
    assert env_factory_of(agent).backend == backend and reason in env_factory_of(agent).reason


def test_an_id_that_now_means_something_else_is_not_native(monkeypatch):
    changed = dataclasses.replace(gymnasium.spec("CartPole-v1"), entry_point=Counter)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", changed)
    assert PPO("CartPole-v1").observation_space.shape == (1,)
    with pytest.raises(FastRLError, match="registered anew"):
        PPO("CartPole-v1", env_backend="native")


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("FrozenLake-v1", {}, "native backend cannot be used: FrozenLake-v1 has no native"),
        ("CartPole-v1", {"env_kwargs": {"render_mode": "human"}}, "does not take render_mode"),
        ("CartPole-v1", {"env_workers": 1}, "env_workers must be 0"),
        (Counter, {}, "env_backend native needs an id"),
        ("CartPole-v1", {"env_backend": "envpool"}, "pip install envpool"),
    ],
)
def test_an_unavailable_backend_is_an_error(env, settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(FastRLError, match=message):
        PPO(env, **{"env_backend": "native", **settings})


def test_evaluation_runs_on_gymnasiums_with_the_same_arguments():
    kwargs = {"g": 2, "max_torque": 5, "max_episode_steps": 7}
    agent = PPO("Pendulum-v1", env_kwargs=kwargs)
    assert isinstance(
        env_factory_of(agent).original.make(1, EnvRequest(policy_of(agent).layout.codec)),
        SyncVecEnv,
    )
    on_gymnasium = fastrl.evaluate(agent, episodes=8, deterministic=False)
    natively = fastrl.evaluate(
        agent, fastrl.envs.make("Pendulum-v1", 8, **kwargs), episodes=8, deterministic=False
    )
    assert on_gymnasium.lengths.tolist() == [7] * 8
    assert on_gymnasium.returns == pytest.approx(natively.returns)


def test_the_native_lander_needs_no_box2d_until_it_is_evaluated(monkeypatch, tmp_path, capsys):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    command = ["train", "--env=LunarLander-v3", "--total-timesteps=1", f"--run-dir={tmp_path}"]
    assert main(command) == 2
    assert "gymnasium[box2d]" in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert main([*command, "--eval-episodes=0"]) == 0
    assert "env_backend native" in "".join(capsys.readouterr().out.splitlines()[:3])


def test_a_stored_backend_does_not_bind_another_environment(tmp_path):
    PPO("CartPole-v1", env_backend="native").save(tmp_path / "agent")
    agent = fastrl.load(tmp_path / "agent", lambda: gymnasium.make("CartPole-v1"))
    assert env_factory_of(agent).backend == "gymnasium"
