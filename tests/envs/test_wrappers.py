"""The setting `env_wrapper`, in Python."""

import copy
import math
import pickle
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipReward, FrameStackObservation, TimeLimit, TransformReward

import fastrl
from fastrl import FastRLError
from fastrl._config.fields import WRAPPERS
from fastrl._training.agent import internals_of
from fastrl._training.checkpoint.format import read_checkpoint

from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder")
SMALL = {"n_envs": 2, "n_steps": 16, "n_epochs": 1, "net_arch": [4], "preset": False, "threads": 1}
STACK = "gymnasium.wrappers.FrameStackObservation"
HALF_REWARD = "gymnasium.wrappers.ClipReward(max_reward=0.5)"


def texts(value):
    return [str(spec) for spec in WRAPPERS.parse("env_wrapper", value)]


def reward_per_step(agent, env=None):
    result = fastrl.evaluate(agent, env, episodes=2)
    return result.returns.sum() / result.lengths.sum()


@pytest.mark.parametrize(
    "value",
    [
        f"{STACK}(stack_size=2) a.B",
        f"{STACK} stack_size=2, a:B",
        f'{STACK} {{"stack_size": 2}} a.B()',
        f'[{{"{STACK}": {{"stack_size": 2}}}}, "a.B"]',
        f"[{{{STACK}: {{stack_size: 2}}}}, a.B]",
        [{STACK: {"stack_size": 2}}, {"a.B": None}],
        {STACK: {"stack_size": 2}, "a.B": {}},
        [partial(FrameStackObservation, stack_size=2), "a.B"],
        [(FrameStackObservation, {"stack_size": 2}), "a.B"],
    ],
)
def test_every_form_means_the_same(value):
    assert texts(value) == [f"{STACK}(stack_size=2)", "a.B"]


def test_the_stored_text_keeps_each_arguments_type():
    kwargs = {"a": (1, 2), "b": [1.0, None], "c": "x y, (", "d": -math.inf, "e": {1: True}}
    (spec,) = WRAPPERS.parse("env_wrapper", texts({"a.B": kwargs}))
    assert repr(spec.kwargs) == repr(kwargs)
    assert texts(partial(ClipReward, max_reward=np.ones(1))) == texts(lambda e: e) == ["function"]


@pytest.mark.parametrize(
    "value",
    [
        *("Wrapper", "a.B(", "a.B(x=open('f'))", "a.B(x=np.float32)", "a.B(**x)", "a.B()()"),
        *("x=1", "a.B x=1 x=2", 3, {"a.B": None, "skip": 2}, {"a.B": [1]}),
    ],
)
def test_what_is_no_wrapper_is_refused(value):
    with pytest.raises(FastRLError, match="env_wrapper must be"):
        texts(value)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"env_wrapper": "os.mkdir"}, "not a subclass of gymnasium.Wrapper"),
        ("CartPole-v1", {"env_wrapper": "no_such.Wrapper"}, "cannot import no_such"),
        ("CartPole-v1", {"env_wrapper": "gymnasium.wrappers.ClipRewards"}, "mean ClipReward"),
        ("CartPole-v1", {"env_wrapper": f"{STACK} size=2"}, "do not fit.*stack_size"),
        ("CartPole-v1", {"env_wrapper": "gymnasium.wrappers.ClipAction"}, "cannot wrap"),
        ("CartPole-v1", {"env_wrapper": lambda env: None}, "returned NoneType"),
        ("CartPole-v1", {"env_wrapper": HALF_REWARD, "env_backend": "native"}, "rules out"),
        (partial(gymnasium.make_vec, "CartPole-v1"), {"env_wrapper": HALF_REWARD}, "is a batch"),
    ],
)
def test_a_wrapper_that_cannot_be_used_is_an_error(env, settings, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.PPO(env, **settings)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_trains_as_the_environment_wrapped_by_hand_does(workers):
    def make():
        doubled = TransformReward(gymnasium.make("CartPole-v1"), lambda r: 2 * r)
        return FrameStackObservation(ClipReward(doubled, max_reward=0.5), 2)

    wrappers = [lambda env: TransformReward(env, lambda r: 2 * r), HALF_REWARD, f"{STACK}(2)"]
    agent = fastrl.PPO("CartPole-v1", env_wrapper=wrappers, env_workers=workers, **SMALL).learn(64)
    assert same_tensors(agent.state_dict(), fastrl.PPO(make, **SMALL).learn(64).state_dict())
    assert reward_per_step(agent) == 0.5
    agent.close()


def test_it_says_that_the_native_version_is_ruled_out():
    agent = fastrl.PPO("CartPole-v1", env_wrapper=HALF_REWARD, **SMALL)
    assert agent.backend["env_backend"] == "gymnasium"
    assert "env_wrapper rules out the native" in internals_of(agent).env_factory.reason


def test_a_list_becomes_the_tuple_that_a_wrapper_asks_for():
    wrapper = {"gymnasium.wrappers.ReshapeObservation": {"shape": [2, 2]}}
    assert fastrl.PPO("CartPole-v1", env_wrapper=wrapper, **SMALL).observation_space.shape == (2, 2)


def test_an_id_is_wrapped_and_the_users_own_environment_is_not(caplog):
    agent = fastrl.PPO("CartPole-v1", env_wrapper=(TimeLimit, {"max_episode_steps": 3}), **SMALL)
    assert fastrl.evaluate(agent, "CartPole-v1", episodes=1).lengths == [3]
    agent = fastrl.PPO("CartPole-v1", env_wrapper=HALF_REWARD, **SMALL)
    agent.save("agent")
    by_hand = ClipReward(gymnasium.make("CartPole-v1"), max_reward=0.75)
    assert reward_per_step(agent, by_hand) == reward_per_step(fastrl.load("agent", by_hand)) == 0.75
    assert "used as it is" not in caplog.text
    assert reward_per_step(agent, gymnasium.make("CartPole-v1")) == 1
    assert "trained with gymnasium.wrappers.ClipReward" in caplog.text


def test_checkpoints_and_copies_keep_the_wrappers():
    def make():
        return gymnasium.make("CartPole-v1")

    for env, again in (("CartPole-v1", None), (make, make)):
        fastrl.PPO(env, env_wrapper=partial(ClipReward, max_reward=0.5), **SMALL).save("agent")
        assert reward_per_step(fastrl.load("agent", again).learn(32)) == 0.5
    agent = fastrl.PPO("CartPole-v1", env_wrapper=lambda env: ClipReward(env, 0, 0.5), **SMALL)
    assert reward_per_step(copy.deepcopy(agent)) == 0.5
    assert reward_per_step(pickle.loads(pickle.dumps(agent))) == 0.5


def test_a_function_must_be_given_again_but_not_to_act():
    def wrapper(env):
        return ClipReward(env, max_reward=0.5)

    fastrl.PPO("CartPole-v1", env_wrapper=wrapper, **SMALL).save("agent")
    assert fastrl.load("agent").predict(np.zeros(4))[0] in (0, 1)
    with pytest.raises(FastRLError, match=r"fastrl.load\(path, env_wrapper=...\)"):
        fastrl.load("agent").learn(32)
    assert reward_per_step(fastrl.load("agent", env_wrapper=wrapper)) == 0.5


@pytest.mark.parametrize(
    ("name", "message"), [("my_wrappers.W", "never imports"), ("builtins.print", "not a subclass")]
)
def test_a_checkpoint_imports_nothing_and_calls_only_wrappers(name, message, tmp_path, monkeypatch):
    (tmp_path / "my_wrappers.py").write_text("from gymnasium import Wrapper as W")
    monkeypatch.syspath_prepend(tmp_path)
    fastrl.PPO("CartPole-v1", **SMALL).save(file := tmp_path / "agent")
    snapshot = read_checkpoint(file)
    snapshot.record["settings"]["env_wrapper"] = [name]
    snapshot.save(file)
    with pytest.raises(FastRLError, match=message):
        fastrl.evaluate(fastrl.load(file))
    assert "my_wrappers" not in sys.modules


@pytest.mark.parametrize(("key", "hint"), [("mission", "FlatObsWrapper"), ("note", "FilterObs")])
def test_a_refused_space_gets_a_hint_at_a_wrapper(key, hint):
    def with_text(env):
        space = spaces.Dict({"x": env.observation_space, key: spaces.Text(4)})
        return gymnasium.wrappers.TransformObservation(env, lambda x: {"x": x, key: "go"}, space)

    with pytest.raises(FastRLError, match=f"env_wrapper to .*{hint}"):
        fastrl.PPO("CartPole-v1", env_wrapper=with_text)
    keep = "gymnasium.wrappers.FilterObservation(filter_keys=['x'])"
    agent = fastrl.PPO("CartPole-v1", env_wrapper=[with_text, keep], **SMALL)
    assert list(agent.observation_space) == ["x"]
