import sys

import gymnasium
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from fastrl import PPO, FastRLError
from fastrl._envs.registry import resolve

from support.toy_envs import Counter, in_turn


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("LunarLander-v2", "LunarLander-v3"),
        ("LunarLanderContinuous-v2", "LunarLanderContinuous-v3"),
        ("Pendulum-v0", "Pendulum-v1"),
        ("CartPole", "CartPole-v1"),
    ],
)
def test_a_fallback_id_logs_a_warning_or_is_refused(typed, meant, caplog):
    assert resolve(typed, {}) == meant
    (line,) = caplog.messages
    assert typed in line and meant in line
    with pytest.raises(FastRLError, match=meant):
        PPO(typed, strict=True)


def test_a_module_prefix_and_keyword_arguments():
    agent = PPO("support.toy_envs:Counter-v0", env_kwargs={"length": 5}, n_steps=8)
    assert next(agent.iterate(64))["episode_length"] == 5


one_env = Counter()


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPol-v1", {}, "did you mean CartPole-v1"),
        ("cartpole-v1", {}, "did you mean CartPole-v1"),
        ("CartPole-v7", {}, "did you mean CartPole-v1"),
        ("", {}, "unknown environment id"),
        ("HalfCheetah-v2", {"strict": True}, r"retired .* using HalfCheetah-v\d"),
        ("no_such_module:Thing-v0", {}, "cannot import no_such_module"),
        ("a:b:Thing-v0", {}, "not the name of a module"),
        ("CartPole-v1", {"env_kwargs": {"gravty": 1}}, "env_kwargs do not fit .*gravty"),
        (42, {}, "env must be an id"),
        (lambda: 42, {}, "must return a gymnasium.Env or a PettingZoo environment, not int"),
        (lambda: one_env, {}, "returns the same environment each time"),
        (in_turn(Counter(), Counter(action_space=spaces.Discrete(3))), {"n_envs": 2}, "differ"),
        (Counter(), {"env_kwargs": {"length": 2}}, "only when env is an id, a class or a"),
        (Counter, {"env_kwargs": {"lenght": 2}}, "env_kwargs do not fit Counter: .*lenght"),
        (Counter(), {"n_envs": 4}, "n_envs is 4, but .* holds 1"),
        (Counter(), {"env_workers": 1}, "env_workers needs an id or a function"),
        (SyncVectorEnv([Counter] * 2), {"n_envs": 4}, "holds 2"),
        (SyncVectorEnv([Counter] * 2), {"max_episode_steps": 4}, "TimeLimit"),
    ],
)
def test_what_cannot_be_made_raises_a_one_line_error(env, settings, message):
    with pytest.raises(FastRLError, match=message) as caught:
        PPO(env, **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("LunarLander-v3", "Box2D", "box2d"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_a_missing_simulator_says_what_to_install(env, module, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    assert env in gymnasium.registry
    with pytest.raises(FastRLError, match=rf'pip install "gymnasium\[{extra}\]"'):
        PPO(env, env_backend="gymnasium")
