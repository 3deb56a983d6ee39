"""What the user asks for and does not get is never passed over in silence."""

import sys

import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, registry
from gymnasium.vector import SyncVectorEnv

import fastrl

from support import off_policy
from support.on_policy import ROWS, SMALL, make
from support.toy_envs import Counter

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", 0.5), ("lr_schedule", lambda _: 0.1), ("gamma", "?"), ("clip_range", 0.1)],
)
def test_assigning_to_a_setting_warns_once(name, value, caplog):
    agent = make("a2c")
    for _ in range(2):
        setattr(agent, name, value)
    (warning,) = caplog.messages
    assert f"agent.{name} has no effect" in warning and getattr(agent, name) is value


def test_a_subclass_may_keep_its_settings_and_anything_else(caplog):
    class Mine(fastrl.PPO):
        def __init__(self, **settings):
            self.gamma = 0.5
            super().__init__("CartPole-v1", **settings)
            for name, value in settings.items():
                setattr(self, name, value)
            self.notes = []

    agent = Mine(**SMALL, seed=4, ent_coef="lin_0.1", learning_rate=lambda left: left)
    assert not caplog.messages
    agent.learning_rate = lambda left: 0
    assert "agent.learning_rate has no effect" in caplog.text


class Configured(Counter):
    def __init__(self, option):
        super().__init__()


@pytest.mark.parametrize(
    ("option", "warning"),
    [
        ((1, 2), "option=(1, 2) becomes [1, 2]"),
        ({1: "a"}, "option={1: 'a'} becomes {'1': 'a'}"),
        ([{"at": (0,)}], "becomes [{'at': [0]}]"),
        (np.float64(2), "becomes 2.0"),
        (np.ones(2), "will need env="),
        ({"a": [1, 2.0, None, True, "b", float("nan")]}, None),
    ],
)
def test_saving_warns_of_env_kwargs_that_change(option, warning, monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(registry, "Mine-v0", EnvSpec("Mine-v0", Configured))
    agent = fastrl.PPO("Mine-v0", env_kwargs={"option": option})
    for _ in range(2):
        agent.save(tmp_path / "agent")
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_recorded_pettingzoo_id_imports_nothing(tmp_path, monkeypatch):
    pytest.importorskip("pettingzoo")
    (tmp_path / "harmless_registrar.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    env = "harmless_registrar:classic/tictactoe-v3"
    fastrl.PPO(env, preset=False, n_envs=1, n_steps=8, batch_size=8).save(tmp_path / "agent")
    del sys.modules["harmless_registrar"]
    assert len(fastrl.evaluate(fastrl.load(tmp_path / "agent"), episodes=1).returns) == 1
    assert fastrl.load(tmp_path / "agent").learn(8).num_timesteps >= 8
    assert "harmless_registrar" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "budget", "warning"),
    [
        ({"batch_episodes": 20}, {"total_timesteps": 40}, "50% more than the 40"),
        ({"batch_episodes": 20}, {"total_episodes": 21}, "lower batch_episodes"),
        ({}, {"total_episodes": 20}, "took 40 episodes, 100% more"),
        (
            {"normalize_obs": True, "warmup_episodes": 20},
            {"total_timesteps": ROWS},
            "or warmup_episodes",
        ),
        ({}, {"total_timesteps": 70}, "rounded up to 128"),
        ({"batch_episodes": 20}, {"total_timesteps": 58}, None),
        ({}, {"total_timesteps": ROWS, "total_episodes": 1000}, None),
    ],
)
def test_an_overshot_budget_gets_one_warning(settings, budget, warning, caplog):
    make("a2c", Counter, **settings).learn(**budget)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_steps_that_only_reset_can_cost_another_rollout(caplog):
    agent = fastrl.A2C(SyncVectorEnv([Counter]), n_steps=40).learn(40)
    assert f"took {agent.num_timesteps} timesteps, 50% more" in caplog.text


def test_an_off_policy_agent_warns_of_surplus_episodes(caplog):
    off_policy.make("sac", n_envs=4).learn(total_episodes=2)
    assert "took 4 episodes" in caplog.text and "lower n_envs" in caplog.text


@pytest.mark.parametrize(
    "name",
    ["on_step", "_on_step", "_on_rollout_end", "on_epsiode_end", "onUpdateEnd", "update_end"],
)
def test_a_misnamed_callback_method_is_named(name, caplog):
    base = type("Base", (fastrl.Callback,), {name: lambda self: None})
    make("a2c").learn(ROWS, [type("Mine", (base,), {})()])
    (warning,) = caplog.messages
    assert warning.startswith(f"Mine.{name} will never be called")


def test_a_callbacks_helpers_are_not_taken_for_hooks(caplog):
    class Mine(fastrl.Callback):
        on_gpu = False

        def on_update_end(self, run, report):
            return [self._on_goal() for _ in range(1)]

        def _on_goal(self):
            pass

        def summary(self):
            pass

        @property
        def on_time(self):
            raise AssertionError

    make("a2c").learn(ROWS, Mine())
    assert not caplog.messages
