"""The exported C header compiles cleanly, and acts as `predict` does."""

import ctypes
import subprocess

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._envs.spaces.trees import leaves, pick

from support.commands import fastrl_command

pytestmark = pytest.mark.usefixtures("one_thread")
STRICT = "-Wall -Wextra -pedantic -Wconversion -Wdouble-promotion -Wshadow -Werror".split()  # noqa: SIM905
VECTOR, THREE = Box(-3, 3, (5,)), Discrete(3)
TORQUES = Box(np.float32([-0.1, 2]), np.float32([0.3, 9]))
PARTS = Dict({"a": Discrete(3, start=-1), "b": Tuple([VECTOR, MultiDiscrete([2, 3])])})
MIXED_ACTIONS = Tuple([Discrete(3, start=4), TORQUES, MultiBinary(2), Box(-9, 9, (2,), np.int32)])
WITH_MASK = Dict({"action_mask": MultiBinary(3), "state": VECTOR, "x*/": VECTOR})
WITH_PICTURE = Dict({"a": VECTOR, "b": Box(0, 255, (3, 3, 3), np.uint8)})


class Spaces(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][2] = 1
        return observation, {}


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.picture, self.numbers = nn.Linear(54, 6, bias=False), nn.Linear(10, 6)
        self.after = nn.Sequential(
            nn.LayerNorm(12, elementwise_affine=False), nn.GELU("tanh"), nn.Dropout(), nn.ELU(0.5)
        )

    def forward(self, parts):
        picture = self.picture(parts["b"].flatten(1) / 255).sigmoid()
        return self.after(torch.cat([picture, self.numbers(parts["a"]) - 2 * picture], 1))


def random_agent(algo, observations, actions, **settings):
    agent = algo(Spaces(observations, actions), **{"net_arch": [9, 7], **settings})
    weights = agent.state_dict()
    for name, tensor in weights.items():
        if name.endswith("variance"):
            tensor.uniform_(0.01, 2)  # The small ones make the normaliser clip.
        elif tensor.ndim:
            tensor.normal_(0, 1 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.2)
    agent.load_state_dict(weights)
    return agent


def compiled(header):
    library = header.with_suffix(".so")
    flags = ["-std=c99", *STRICT, "-DFASTRL_API=", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-x", "c", header, "-o", library, "-lm"], check=True)
    return ctypes.CDLL(library)


def flat(space, value, without=()):
    paths = (path for path, _ in leaves(space) if not set(path) & set(without))
    return np.concatenate([np.ravel(pick(value, p, "")) for p in paths]).astype(np.float32)


def pointer(array):
    return None if array is None else array.ctypes.data_as(ctypes.c_void_p)


AGENTS = [
    (fastrl.PPO, VECTOR, THREE, {"normalize_obs": True}),
    (fastrl.PPO, PARTS, MIXED_ACTIONS, {"activation": "elu", "layer_norm": True}),
    (fastrl.PPO, VECTOR, TORQUES, {"rnn": "lstm", "rnn_size": 5, "shared_trunk": True}),
    (fastrl.TRPO, PARTS, TORQUES, {"rnn": "gru", "rnn_size": 6, "frame_stack": 2}),
    (fastrl.A2C, Box(-1, 1, (2, 2)), Box(-np.inf, np.inf, (1, 2)), {"obs_differences": 2}),
    (fastrl.PPG, WITH_MASK, THREE, {"central_critic": True, "activation": "leaky_relu"}),
    (fastrl.PPO, WITH_PICTURE, TORQUES, {"frame_stack": 2, "normalize_obs": True}),
    (fastrl.ACER, Discrete(7), THREE, {"net_arch": []}),
    (fastrl.DQN, VECTOR, THREE, {"dueling": True, "activation": "silu"}),
    (fastrl.QRDQN, VECTOR, THREE, {"n_quantiles": 4, "frame_stack": 3, "obs_differences": 1}),
    (fastrl.TD3, VECTOR, Box(-50, 50, (2,), np.int32), {"activation": "gelu"}),
    (fastrl.SAC, VECTOR, TORQUES, {"residual_blocks": 2, "normalize_obs": True}),
    (fastrl.TQC, VECTOR, TORQUES, {"use_sde": True, "net_arch": []}),
]


@pytest.mark.parametrize(("algo", "space", "actions", "settings"), AGENTS, ids=range(len(AGENTS)))
def test_the_header_acts_as_predict_does(algo, space, actions, settings, tmp_path):
    modules = {"encoder": Branches()} if space is WITH_PICTURE else {}
    agent, env = random_agent(algo, space, actions, **settings, **modules), Spaces(space, actions)
    fastrl.export(agent, tmp_path / "policy.h")
    library, seen = compiled(tmp_path / "policy.h"), set()
    space.seed(0)
    for _ in range(4):
        library.fastrl_reset()
        state = None
        for _ in range(10):
            observation, _ = env.reset()
            expected, state = agent.predict(observation, state)
            inputs, found = flat(space, observation, ["state"]), 0 * flat(actions, expected)
            library.fastrl_policy(pointer(inputs), pointer(found))
            np.testing.assert_allclose(found, flat(actions, expected), rtol=1e-4, atol=1e-5)
            seen.add(found.tobytes())
    assert len(seen) > 1


def test_masks_and_bad_observations_with_a_state_of_ones_own(tmp_path):
    space, actions = Tuple([THREE, VECTOR]), MultiDiscrete([3, 2])
    agent = random_agent(fastrl.PPO, space, actions, rnn="gru", rnn_size=4)
    fastrl.export(agent, tmp_path / "policy.h")
    library, found = compiled(tmp_path / "policy.h"), np.zeros(2, np.float32)
    memory, state, rng = np.zeros(5, np.float32), None, np.random.default_rng(0)

    def act(inputs, mask=None):
        return library.fastrl_act(*map(pointer, (memory, np.float32(inputs), mask, found)))

    for _ in range(10):
        observation, mask = space.sample(), np.float32([*rng.permutation([0, 1, 1]), 0, 1])
        expected, state = agent.predict(observation, state, action_masks=mask)
        assert act(flat(space, observation), mask) == 1
        assert np.array_equal(found, expected)
    before, nothing = memory.copy(), np.float32([1, 1, 1, 0, 0])
    for inputs, mask in [([3] * 6, None), ([0, np.nan] * 3, None), ([0] * 6, nothing)]:
        assert act(inputs, mask) == 0
        assert np.isnan(found).all()
        assert np.array_equal(memory, before)


@pytest.mark.usefixtures("scratch_folder")
def test_the_command_writes_a_header_for_two_files_of_c_and_cpp(tmp_path):
    agent = random_agent(fastrl.PPO, VECTOR, TORQUES, rnn="lstm", rnn_size=3, frame_stack=2)
    agent.save("agent")
    assert fastrl_command("export agent --format c -o policy.h") == 0
    (tmp_path / "other.c").write_text('#include "policy.h"\n#include "policy.h"\n')
    (tmp_path / "main.cpp").write_text("""
        #include <stdio.h>
        #include "policy.h"
        int main() {
          float observation[FASTRL_OBSERVATION_SIZE] = {1, 2}, action[FASTRL_ACTION_SIZE];
          fastrl_policy(observation, action);
          printf("%.9g %.9g", double(action[0]), double(action[1]));
        }
    """)
    subprocess.run(["cc", "-O2", *STRICT, "other.c", "main.cpp", "-o", "main", "-lm"], check=True)
    printed = np.float32(subprocess.check_output("./main").split())
    np.testing.assert_allclose(printed, agent.predict(np.float32([1, 2, 0, 0, 0]))[0], rtol=1e-5)


def test_what_c_cannot_hold_is_refused_by_name(tmp_path):
    broken = random_agent(fastrl.PPO, VECTOR, THREE)
    broken.load_state_dict(broken.state_dict() | {"actor.layers.0.bias": torch.full((9,), np.inf)})
    for agent, cause in [
        (random_agent(fastrl.PPO, WITH_PICTURE, THREE), "has a CNN"),
        (random_agent(fastrl.PPO, VECTOR, THREE, encoder=nn.Softplus()), "Softplus"),
        (broken, "actor.layers.0.bias holds NaN or an infinity"),
    ]:
        with pytest.raises(FastRLError, match=cause):
            fastrl.export(agent, tmp_path / "policy.h")
    assert not list(tmp_path.iterdir())
