"""Which groups of a `Dict` observation the actor reads."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import fastrl
from fastrl import PPO
from fastrl._training.agent import internals_of
from fastrl._training.checkpoint.init_from import load_weights


class Groups(gymnasium.Env):
    action_space = Box(-1, 1, (1,))

    def __init__(self, names):
        self.observation_space = Dict({name: Box(-9, 9, (2,)) for name in names})

    def reset(self, seed=None, options=None):
        return {name: np.ones(2, np.float32) for name in self.observation_space}, {}


def read_by_actor(agent):
    seen = {name: np.ones(2) for name in agent.observation_space}

    def act(observation):
        return agent.predict(observation, deterministic=True)[0]

    return " ".join(name for name in sorted(seen) if act(seen | {name: -seen[name]}) != act(seen))


CENTRAL = {"central_critic": True}


@pytest.mark.parametrize(
    ("names", "settings", "read", "warned"),
    [
        ("state privileged_state", CENTRAL, "state", None),
        ("state privileged_state height", CENTRAL, "height state", None),
        ("policy critic", CENTRAL, "policy", None),
        ("state critic", CENTRAL, "state", None),
        ("obs states", CENTRAL, "obs", None),
        ("obs state", CENTRAL, "obs", None),
        ("obs state critic", CENTRAL, "critic obs", "critic"),
        ("policy critic privileged_state", CENTRAL, "critic policy", "critic"),
        ("policy critic", CENTRAL | {"state_key": "policy"}, "critic", "critic"),
        ("state privileged_state", {}, "privileged_state state", "privileged_state"),
    ],
)
def test_the_critics_group_is_hidden_or_named_in_a_warning(names, settings, read, warned, caplog):
    assert read_by_actor(PPO(Groups(names.split()), **settings)) == read
    assert len(caplog.messages) == bool(warned)
    assert not warned or f"observation group {warned}," in caplog.text


def test_a_checkpoint_keeps_the_group_that_its_actor_read(monkeypatch, tmp_path):
    env = Groups(["state", "privileged_state"])
    with monkeypatch.context() as patch:  # The first release took `state_key` literally.
        patch.setattr("fastrl._training.infer_task.privileged_key", lambda space, key: key)
        PPO(env, **CENTRAL).save(tmp_path / "old")
    PPO(env, **CENTRAL).save(tmp_path / "new")
    assert read_by_actor(fastrl.load(tmp_path / "old", env)) == "privileged_state"
    assert read_by_actor(fastrl.load(tmp_path / "new", env)) == "state"
    with pytest.raises(fastrl.FastRLError, match="actors read different observations"):
        load_weights(internals_of(PPO(env, **CENTRAL)), tmp_path / "old")
