"""Checkpoints of hard tasks, as a release has written them."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from safetensors.torch import load_file

import fastrl

from support.internals import policy_of
from support.rich_envs import IMAGE, Rich
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
DATA = Path(__file__).parents[1] / "data/tasks_v1"


class Lenient(Rich):
    def step(self, action):
        self.mask[:] = 1
        return super().step(action)


ENVS = {
    "cnn": partial(Rich, Box(0, 255, (2, 2, 1), np.uint8)),
    # An MLP on images, trained without the masks that its environment gives.
    "without_traits": partial(Lenient, IMAGE, masks="info"),
}


def outputs(agent):
    codec = policy_of(agent).layout.codec
    row = np.ones((1, codec.size), np.float32)
    rows, _ = policy_of(agent).preprocessor.policy_inputs(row, None, None)
    logits = policy_of(agent).actor.forward(rows, ["policy"])["policy"]
    return [*logits[0].tolist(), *policy_of(agent).values(rows).flatten().tolist()]


@pytest.mark.parametrize("path", sorted(DATA.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_stored_sample_opens_whole_and_trains_on(path, tmp_path):
    if path.stem == "self_play":
        pytest.importorskip("pettingzoo")
    agent = fastrl.load(path, ENVS.get(path.stem))
    expected = json.loads(path.with_name("outputs.json").read_text())[path.stem]
    assert outputs(agent) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    agent.save(tmp_path / "copy")
    assert same_tensors(load_file(tmp_path / "copy"), load_file(path))
    before = agent.num_timesteps
    assert (
        fastrl.load(tmp_path / "copy", ENVS.get(path.stem)).learn(16).num_timesteps == before + 16
    )
