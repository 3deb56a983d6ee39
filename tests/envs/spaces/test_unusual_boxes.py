"""Bare numbers as observations, whole numbers as actions, and stacks of colour frames."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import FrameStackObservation

import fastrl
from fastrl import PPO, SAC, TD3, FastRLError
from fastrl._envs.spaces import ActionCodec, ScaledActionCodec, observations
from fastrl._models.modules.cnn import _channels_first
from fastrl._training import infer_task

from support.internals import collect
from support.toy_envs import Counter, Spaces

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
OFF_POLICY = {"net_arch": [8], "batch_size": 8, "learning_starts": 16}


class Bare(Counter):
    def __init__(self, kind, shape=(1,)):
        super().__init__()
        self.kind, self.observation_space = kind, Box(0, 9, shape)

    def observe(self):
        return self.kind(self.count + 4)


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize("kind", [int, float, np.float32, np.int64, np.array, torch.tensor])
def test_a_bare_number_fills_a_box_of_one(kind, shape):
    agent = PPO(Bare(kind, shape), **QUICK)
    assert collect(agent).buffer["observations"].flatten()[:4].tolist() == [4, 5, 6, 4]
    assert agent.value(kind(5)) == agent.value(np.full(shape, 5))
    assert np.shape(agent.predict(kind(5))[0]) == ()


def test_a_bare_number_fills_a_box_of_one_inside_a_dict():
    agent = PPO(Spaces(Dict(a=Box(0, 9, (1,)), b=Box(0, 9, (2,))), Discrete(2)), **QUICK)
    assert agent.value({"a": 3, "b": [1, 2]}) == agent.value({"a": [3], "b": [1, 2]})


def test_a_bare_number_is_not_spread_over_a_larger_box():
    with pytest.raises(FastRLError, match=r"has shape \(\), but the space's is \(2,\)"):
        PPO(Bare(float, (2,)), **QUICK).learn(16)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(-2, 3, (6,), np.int64), [-2, -1, 0, 1, 2, 3]),
        (Box(0, 255, (6,), np.uint8), [0, 0, 0, 1, 2, 255]),
        (Box(0, 1, (6,), np.bool_), [False, False, False, True, True, True]),
        (Box(-np.inf, np.inf, (6,), np.int32), [-(2**31), -1, 0, 1, 2, 2**31 - 1]),
        (Box(-np.inf, np.inf, (6,), np.int64), [-(2**63), -1, 0, 1, 2, 2**63 - 1024]),
    ],
)
def test_samples_are_rounded_to_the_nearest_whole_number_within_the_bounds(space, expected):
    (action,) = ActionCodec(space).decode(np.float32([[-1e30, -0.6, 0.4, 0.6, 2.4, 1e30]]))
    assert action.tolist() == expected and action.dtype == space.dtype


def test_uniform_samples_give_every_whole_number_the_same_share():
    samples = np.linspace(-1, 1, 400, dtype=np.float32)[:, None]
    actions = ScaledActionCodec(Box(3, 6, (1,), np.int16)).decode(samples)
    assert np.bincount(actions.ravel()).tolist() == [0, 0, 0, 100, 100, 100, 100]


class Order(Counter):
    """It pays most for the action (2, -1)."""

    def __init__(self):
        super().__init__(length=1, action_space=Box(-3, 3, (2,), np.int32))

    def step(self, action):
        self.reward = -float(np.abs(action - [2, -1]).sum())
        return super().step(action)


@pytest.mark.parametrize(
    ("kind", "settings", "steps"),
    [
        (PPO, {"n_steps": 128, "learning_rate": 0.01, "n_epochs": 4}, 1536),
        (SAC, {"net_arch": [32], "batch_size": 32, "learning_rate": 0.01}, 800),
    ],
)
def test_an_agent_finds_the_best_whole_numbers(kind, settings, steps, tmp_path):
    kind(Order(), **settings).learn(steps).save(tmp_path / "agent.safetensors")
    action, _ = fastrl.load(tmp_path / "agent.safetensors").predict([0.0])
    assert action.tolist() == [2, -1] and action.dtype == np.int32


def test_an_algorithm_that_scales_actions_refuses_whole_numbers_without_bounds():
    with pytest.raises(FastRLError, match="is unbounded"):
        TD3(Counter(action_space=Box(0, np.inf, (1,), np.int64)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [(PPO, QUICK), (TD3, OFF_POLICY)])
def test_an_onnx_model_gives_the_same_whole_numbers(kind, settings, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    actions = Dict(a=Box(-4, 9, (2,), np.int32), b=Box(-1, 1, (1,)), c=Box(0, 1, (2,), np.bool_))
    agent = kind(Counter(action_space=actions), **settings).learn(32)
    with torch.no_grad():
        agent.load_state_dict({name: 20 * x for name, x in agent.state_dict().items()})
    fastrl.export(agent, tmp_path / "policy.onnx")
    seen = np.linspace(-0.1, 0.1, 41, dtype=np.float32)[:, None]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    a, b, c = session.run(["action.a", "action.b", "action.c"], {"observation": seen})
    expected, _ = agent.predict(seen)
    assert len(np.unique(a)) > 1
    np.testing.assert_array_equal(a, expected["a"], strict=True)
    np.testing.assert_allclose(b, expected["b"], atol=1e-3)
    np.testing.assert_array_equal(c, expected["c"], strict=True)


def image(*shape):
    return Box(0, 255, shape, np.uint8)


def first_convolutions(agent):
    shapes = [tuple(x.shape) for x in agent.state_dict().values() if x.ndim == 4]
    return [shape for shape in shapes if shape[0] == 16]


@pytest.mark.parametrize("axes", ["SHWC", "SCHW", "HWCS", "HWSC"])
def test_each_colour_of_each_stacked_frame_becomes_a_channel(axes):
    planes = torch.rand(4, 3, 10, 12)
    stack = planes.permute(["SCHW".index(axis) for axis in axes])
    (channels,) = _channels_first(stack[None, None])
    assert sorted(channels.tolist()) == sorted(planes.flatten(0, 1).tolist())


@pytest.mark.parametrize(
    ("kind", "frame", "settings", "channels"),
    [
        (PPO, (10, 12, 3), QUICK, 12),
        (PPO, (10, 12, 1), QUICK, 4),
        (PPO, (3, 10, 12), QUICK | {"frame_stack": 2}, 24),
        (SAC, (10, 12, 3), OFF_POLICY, 12),
    ],
)
def test_stacked_colour_frames_go_to_a_cnn(kind, frame, settings, channels, tmp_path):
    env = FrameStackObservation(Spaces(image(*frame), Box(-1, 1, (1,))), 4)
    agent = kind(env, **settings).learn(32)
    assert set(first_convolutions(agent)) == {(16, channels, 3, 3)}
    agent.save(tmp_path / "agent.safetensors")
    seen, _ = env.reset(seed=0)
    assert fastrl.load(tmp_path / "agent.safetensors").value(seen) == agent.value(seen)


@pytest.mark.parametrize(
    "space", [image(2, 8, 8, 3), Dict(stack=image(2, 8, 8, 3), view=image(8, 8, 3))]
)
def test_a_checkpoint_whose_network_flattens_stacked_frames_opens_as_it_was(space, tmp_path):
    def has_three_axes(leaf):
        return len(leaf.shape) == 3

    make, path = partial(Spaces, space, Discrete(2)), tmp_path / "a.safetensors"
    with pytest.MonkeyPatch.context() as earlier_release:
        for module in (observations, infer_task):
            earlier_release.setattr(module, "is_image", has_three_axes)
        agent = PPO(make, **QUICK).learn(16)
        agent.save(path)
    seen, _ = make().reset(seed=0)
    for _ in range(2):
        loaded = fastrl.load(path, make)
        assert loaded.value(seen) == agent.value(seen) and loaded.observation_space == space
        agent = loaded.learn(16)
        agent.save(path)
