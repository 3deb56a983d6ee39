"""A replay buffer that stores each frame once gives what one that stores whole stacks gives."""

from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl._algos.common import replay_sampler
from fastrl._buffers import frames
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import CPU
from fastrl._utils.state_dict import StateDict
from fastrl.ops._device import Gpu

from support.cuda_emulator import standing_in
from support.internals import policy_of, replay_sampler_of
from support.off_policy import make, replay_of
from support.toy_envs import same_tensors

IMAGE = spaces.Box(0, 255, (3, 3, 1), np.uint8)
MIXED = spaces.Dict(left=IMAGE, speed=spaces.Box(-1, 1, (2,)), right=IMAGE)
NEVER = 10**6


class Flicker(gymnasium.Env):
    """Random frames, which sometimes stand still. A step ends the episode with a given chance."""

    def __init__(self, space=IMAGE, ending=0.15):
        self.observation_space, self.action_space = space, spaces.Box(-1, 1, (1,))
        self.ending, self.seen = ending, None

    def observe(self):
        if self.seen is None or self.np_random.random() < 0.7:
            self.observation_space.seed(int(self.np_random.integers(1 << 30)))
            self.seen = self.observation_space.sample()
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return (
            self.observe(),
            self.np_random.random(),
            self.np_random.random() < self.ending,
            False,
            {},
        )


def agent_on(env=Flicker, *, shares=True, **settings):
    settings = {"frame_stack": 3, "learning_starts": NEVER} | settings
    shape = replay_sampler._stack_shape if shares else lambda *_: None
    with mock.patch.object(replay_sampler, "_stack_shape", shape):
        agent = make("td3", env, **settings)
    assert (replay_sampler_of(agent).frames is not None) == shares
    return agent


def drawn_from(agent, n_steps=3):
    """The bits of a draw that is large enough to have every transition."""
    size, drawn = policy_of(agent).layout.size, Drawn.empty(1, 600, CPU)
    copies = [
        Copy("observations", torch.full((600, size + 3), 7.0), 1),
        Copy("next_observations", torch.full((600, size), 7.0)),
        Copy("actions", torch.zeros(600, 1)),
    ]
    replay_sampler_of(agent).bind_draw(drawn, copies, n_steps)(1, 0.9)
    outcome = {name: getattr(drawn, name) for name in Drawn._fields[2:]}
    return outcome | {copy.name: copy.target.view(torch.int32) for copy in copies}


def loaded(stored, *arguments, **settings):
    agent = agent_on(*arguments, **settings)
    replay_sampler_of(agent).load_state_dict(StateDict(per_rank=stored))
    return agent


def next_step_resets():
    return gymnasium.vector.SyncVectorEnv([Flicker] * 2)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Flicker, {}),
        (Flicker, {"frame_stack": 4, "train_freq": 7}),
        (Flicker, {"cnn": False}),
        (partial(Flicker, MIXED), {"frame_stack": 2}),
        (partial(Flicker, ending=1), {}),  # The table must grow.
        (next_step_resets, {"max_episode_steps": None}),
    ],
)
def test_draws_equal_those_of_whole_stacks(env, settings):
    agents = [agent_on(env, shares=shares, **settings) for shares in (True, False)]
    for timesteps in (4, 56, 140):
        for agent in agents:
            agent.learn(timesteps).close()  # The episodes break off without a flag.
        assert same_tensors(*map(drawn_from, agents))


def test_a_stack_that_is_no_shift_of_the_one_before_comes_back_as_it_was():
    agents = [agent_on(shares=shares) for shares in (True, False)]
    for agent in agents:
        replay, rng = replay_sampler_of(agent), np.random.default_rng(0)
        replay.latest["valid"].fill_(True)
        for _ in range(80):
            for name in ("observations", "next_observations"):
                stacks = replay.latest[name].numpy().view(np.uint8)[..., :27]
                stacks[:] = rng.integers(2, size=(1, 2, 3)).repeat(9, 2)
            replay.store()
    assert same_tensors(*map(drawn_from, agents))


def test_training_gives_the_same_weights():
    agents = [agent_on(shares=shares, learning_starts=12, n_steps=2) for shares in (True, False)]
    assert same_tensors(*(agent.learn(80).state_dict() for agent in agents))


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (MIXED, {}),
        (IMAGE, {"cnn": False}),
        (IMAGE, {"buffer_size": 20}),
        (MIXED, {"n_envs": 3, "buffer_size": 90}),
    ],
)
def test_both_stored_forms_load_into_a_buffer_of_any_shape(space, shape, monkeypatch):
    monkeypatch.setattr(frames, "_BYTES_PER_CHUNK", 100)
    env, cnn = partial(Flicker, space), shape.get("cnn")
    compact, whole = (replay_of(agent_on(env, shares=s, cnn=cnn).learn(100)) for s in (True, False))
    expected = loaded(whole, env, shares=False, **shape)
    found = [loaded(stored, env, **shape) for stored in (compact, whole)]
    with standing_in(Gpu(CPU, None)):
        assert same_tensors(drawn_from(loaded(compact, env, **shape)), drawn_from(expected))
    for timesteps in (0, 30):
        for agent in (expected, *found):
            if timesteps:
                agent.learn(timesteps)
            assert same_tensors(drawn_from(agent), drawn_from(expected))


def test_a_snapshot_outlasts_a_logging_interval():
    agent = agent_on(partial(Flicker, ending=0.5))
    for _ in range(8):
        expected, snapshot = replay_of(agent), replay_sampler_of(agent).snapshot()
        agent.learn(20)
        assert same_tensors({name: tensor.whole() for name, tensor in snapshot().items()}, expected)


def test_a_file_holds_about_one_frame_for_each_transition(tmp_path):
    agent = agent_on(partial(Flicker, ending=0), max_episode_steps=25, buffer_size=200).learn(400)
    assert len(replay_of(agent)["frames"]) == 200 + 200 // 25
    agent.save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent", partial(Flicker, ending=0))
    agent.close()  # Both go on with new episodes.
    assert same_tensors(drawn_from(resumed.learn(2)), drawn_from(agent.learn(2)))


def test_a_million_atari_steps_take_under_eight_gigabytes():
    env = partial(Flicker, spaces.Box(0, 255, (84, 84), np.uint8))
    replay = replay_sampler_of(agent_on(env, frame_stack=4, cnn=False, buffer_size=10_000))
    assert 100 * (replay.ring.nbytes + replay.frames.table.nbytes) < 8e9


def test_damaged_frames_are_refused():
    stored = replay_of(agent_on().learn(40))
    for damage, message in (
        ({"frames": stored["frames"][:, 1:]}, "rows of 9 bytes"),
        ({"frames": stored["frames"][:5]}, "frames that it does not have"),
        ({"observations": stored["observations"] - 1}, "frames that it does not have"),
    ):
        with pytest.raises(fastrl.FastRLError, match=message):
            loaded(stored | damage)
