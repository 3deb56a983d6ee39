"""A `CompiledEnv` as an ordinary Gymnasium environment. Nothing here compiles."""

import copy
import pickle
import sys
from typing import Annotated, ClassVar, Literal

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env
from numpy.typing import NDArray

import fastrl
from fastrl import FastRLError
from fastrl.envs import CompiledEnv

from support.compiled_envs import Queue, Slider, Switches


def with_field(annotation, **members):
    return type("Env", (Slider,), {"__annotations__": {"field": annotation}, **members})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_class", [Slider, Switches])
def test_gymnasium_accepts_it(env_class):
    check_env(env_class(), skip_render_check=True)


def test_an_episode_is_what_the_methods_say():
    env, x = Slider(max_episode_steps=2), np.random.default_rng(3).random()
    assert env.reset(seed=3) == (np.float32(x), {})
    assert env.step([1.0])[1:] == (-(x + 0.1), False, False, {})
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env)), env):
        assert other.step([2.0])[1:] == (-(x + 0.1 + 0.2), False, True, {})


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[np.ndarray, (2, 3), np.int8],
        Annotated[NDArray[np.int8], 2, 3],
        np.ndarray[tuple[Literal[2], Literal[3]], np.dtype[np.int8]],
        np.dtype((np.int8, (2, 3))),
        np.zeros((2, 3), np.int8),
        "Annotated[np.ndarray, (2, 3), np.int8]",
    ],
)
def test_spellings_of_an_array_with_a_shape(annotation):
    env = with_field(annotation, __module__=__name__)()
    np.testing.assert_array_equal(env.field, np.zeros((2, 3), np.int64), strict=True)
    env.field[0, 0] = 130
    env.reset()
    assert env.field[0, 0] == 130 - 256


@pytest.mark.parametrize("annotation", [np.ndarray, NDArray[np.float32], "a_local_name"])
def test_the_first_array_decides_what_the_annotation_does_not(annotation):
    env, given = with_field(annotation)(), np.zeros(2, np.float32)
    env.reset()
    env.field = given
    env.field += 0.1
    env.reset()
    assert env.field.tolist() == [float(np.float32(0.1))] * 2 and not given.any()
    with pytest.raises(FastRLError, match=r"field must have the shape \(2,\)"):
        env.field = np.zeros(3)


def test_fields_hold_what_they_declare():
    env = Queue(arrivals=2)
    env.waiting = np.float32(3)
    assert (repr(env.arrivals), repr(env.waiting)) == ("2.0", "3")
    for wrong in (0.5, float("nan"), 2**63, 2**80, "3", None, (1, 2)):
        with pytest.raises(FastRLError, match=r"Queue\.waiting"):
            env.waiting = wrong


def test_instances_share_no_default_array():
    env_class = with_field(np.ndarray, field=np.zeros(2))
    env_class().field[0] = 1
    assert not env_class().field.any()
    assert env_class(field=[1, 2, 3]).field.dtype == np.float64


@pytest.mark.parametrize(
    ("env_class", "kwargs", "message"),
    [
        (Queue, {"arrival": 1}, "did you mean arrivals"),
        (Queue, {"waiting": 1}, "state since it has no default"),
        (Queue, {"arrivals": "many"}, "must be numeric"),
        (Queue, {"max_episode_steps": 0}, "max_episode_steps"),
        (with_field(ClassVar[int], field=1), {"field": 2}, "does not take field"),
        (CompiledEnv, {}, "lacks a space"),
    ],
)
def test_wrong_arguments_are_named(env_class, kwargs, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.PPO(env_class, env_kwargs=kwargs)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(0, 1, (2,)), (1, 2, 3), "shape"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), "shape"),
        (Box(0, 255, (1,), np.uint8), 256, "not a uint8"),
        (Discrete(3), 3, "not in Discrete"),
        (Discrete(3), 0.5, "integers"),
        (Dict(a=Discrete(2)), {"b": 0}, "parts"),
    ],
)
def test_an_observation_must_fit(space, observation, message):
    members = {"observation_space": space, "observe": lambda self: observation}
    with pytest.raises(FastRLError, match=message):
        type("Env", (Slider,), members)().reset()


def test_a_step_needs_a_reset_and_an_action_of_the_space():
    env = Queue()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    for action in (3, -1, 0.5, float("nan"), (0, 0)):
        with pytest.raises(FastRLError, match="the action"):
            env.step(action)


class WithInfo(Slider):
    def step(self, action):
        return *super().step(action)[:4], {"x": self.x}


@pytest.mark.parametrize(
    ("env_class", "reason"), [(Slider, r"fastrl-engine[numba]"), (WithInfo, "overrides step")]
)
def test_it_runs_interpreted_with_a_warning(env_class, reason, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "numba", None)
    agent = fastrl.PPO(env_class, n_envs=2, n_steps=32)
    agent.learn(64)
    assert agent.backend["env_backend"] == "gymnasium"
    (message,) = caplog.messages
    assert reason in message
    for settings in ({"strict": True}, {"env_backend": "numba"}):
        with pytest.raises(FastRLError, match="not compiled"):
            fastrl.PPO(env_class, **settings)


def test_an_instance_is_interpreted_and_the_run_says_so():
    (fallback,) = fastrl.PPO(Slider()).backend["fallbacks"]
    assert "only its class or its id can be compiled" in fallback


def test_only_a_compiled_env_runs_on_numba():
    with pytest.raises(FastRLError, match="CartPole-v1 is not one"):
        fastrl.PPO("CartPole-v1", env_backend="numba")
