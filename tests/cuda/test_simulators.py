"""Batched simulators stay on the device, and train there as they do on the host."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl._collect.tensor_envs import _Encoder, action_decoder
from fastrl._envs.spaces import ActionCodec, ObservationCodec

from support.cuda_emulator import on_the_host
from support.device_memory import distant_gpu
from support.internals import replay_sampler_of
from support.on_device import make
from support.simulators import COUNT, FALL, IsaacLike, ManiSkillLike, ManiSkillVectorLike, RslRlLike
from support.toy_envs import replacing

SHAPES = [IsaacLike, partial(IsaacLike, gives_finals=True), RslRlLike]
PPO = {"n_steps": 8, "batch_size": None, "n_epochs": 1}
TD3 = {"learning_starts": 6, "batch_size": 8, "buffer_size": 900, "report_steps": 24}
TD3 |= {"noise_type": "ornstein-uhlenbeck"}
BOTH = {"net_arch": [4], "central_critic": True}


@pytest.mark.parametrize("shape", [*SHAPES, ManiSkillLike, ManiSkillVectorLike])
def test_the_device_learns_what_the_host_learns(compiled_gpu, shape, monkeypatch, caplog):
    device = compiled_gpu.device
    monkeypatch.setattr(compiled_gpu, "download", None)
    found = fastrl.PPO(shape(device), device=str(device), **PPO, **BOTH).learn(48)
    assert caplog.text.count("no final observation") == (shape in (IsaacLike, RslRlLike))
    with on_the_host():
        wanted = fastrl.PPO(shape(), device="cpu", **PPO, **BOTH).learn(48)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_the_device_stores_the_transitions_that_the_host_stores(compiled_gpu, shape):
    def stored(device):
        (env := shape(device)).action_space = spaces.Box(-1, 3, (COUNT, 1))
        agent = fastrl.TD3(env, device=str(device), **TD3, **BOTH).learn(48)
        tensors = replay_sampler_of(agent).state_dict().per_rank
        # After a termination nothing reads the privileged state, and the host leaves it out.
        finals = tensors["final_observations"]
        finals[finals[:, 1] == FALL, 2:] = 0
        return tensors

    found = stored(compiled_gpu.device)
    with on_the_host():
        torch.testing.assert_close(found, stored("cpu"), rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("shape", [IsaacLike, RslRlLike])
@pytest.mark.parametrize(
    ("kind", "settings", "length"),
    [(fastrl.PPO, PPO, "n_steps"), (fastrl.TD3, TD3, "report_steps")],
)
def test_more_steps_take_no_more_waits(emulated, shape, kind, settings, length):
    waits = []
    with distant_gpu(emulated) as gpu:
        for steps in (6, 12):
            agent = kind(shape(gpu.device), device="cuda", **settings | {length: steps}, **BOTH)
            reports = agent.iterate(1e9)
            next(reports), next(reports), gpu.take_waits(), next(reports)
            waits.append(gpu.take_waits())
    assert waits[0] == waits[1]


def test_a_step_through_the_host_is_announced(caplog):
    class OnAGpu(ManiSkillVectorLike):
        def __init__(self):
            super().__init__()
            self.device = "cuda:0"

    fastrl.PPO(OnAGpu(), device="cpu")
    assert "on cuda:0, but each step passes through the host, since the agent" in caplog.text


def test_a_flag_of_nan_is_named_on_the_device(compiled_gpu):
    class Broken(IsaacLike):
        def step(self, actions):
            flags = torch.tensor([0, torch.nan, 0], device=self.device)
            return replacing(3, flags)(super().step(actions))

    with pytest.raises(fastrl.FastRLError, match=r"environment 1, step 1: .* truncated, not NaN"):
        make(compiled_gpu, Broken(compiled_gpu.device)).learn(48)


INTEGERS = spaces.Box(-2, 3, (2,), np.int16)
PARTS = spaces.Dict(
    a=spaces.Box(-1, 1, (2, 1)),
    b=INTEGERS,
    c=spaces.MultiDiscrete([2, 3], start=[1, -1]),
    d=spaces.Discrete(3, start=2),
    e=spaces.MultiBinary(2),
)


@pytest.mark.parametrize("space", [INTEGERS, spaces.Box(0, 1, (2,), bool), PARTS, PARTS["c"]])
def test_actions_are_decoded_as_on_the_host(space):
    codec, rng = ActionCodec(space), np.random.default_rng(0)
    classes = [rng.integers(count, size=50) for count in codec.segments]
    samples = np.column_stack([*classes, rng.normal(0, 3, (50, codec.dims))]).astype(np.float32)
    found = action_decoder(codec, torch.device("cpu"))(torch.from_numpy(samples))
    wanted = torch.utils._pytree.tree_map(torch.from_numpy, codec.decode(samples))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_observations_are_encoded_as_on_the_host():
    (batch := spaces.Dict(PARTS.spaces)).seed(0)
    samples = [batch.sample() for _ in range(9)]
    values = {key: np.stack([sample[key] for sample in samples]) for key in PARTS}
    codec = ObservationCodec(PARTS)
    found = _Encoder(codec, "the observation", torch.device("cpu")).parts(values, 9)
    assert np.array_equal(torch.cat(found, 1), codec.encode(values)[0])
