"""End flags and rewards that Python or NumPy would read as something that was not meant."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from fastrl import PPO, FastRLError

from support.on_policy import Listener
from support.rich_envs import Race
from support.toy_envs import Faulty, replacing

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
FLAGS = [(2, "terminated"), (3, "truncated")]
NOT_FLAGS = [
    (float("nan"), "NaN"),
    (np.float32("nan"), "NaN"),
    (None, "None"),
    ("False", "'False'"),
    (0.25, "0.25"),
    ([False, False], r"\[False, False\]"),
]


class FaultyRace(Race):
    """In the first step, one of runner_1's entries is `value`."""

    def __init__(self, position, value):
        super().__init__()
        self.position, self.value = position, value

    def step(self, actions):
        result = super().step(actions)
        if self.time == 1:
            result[self.position]["runner_1"] = self.value
        return result


@pytest.mark.parametrize(("position", "name"), FLAGS)
@pytest.mark.parametrize(("value", "shown"), NOT_FLAGS)
def test_what_is_not_a_flag_is_refused_by_name(position, name, value, shown):
    cause = rf"step\(\): it must return True or False for {name}, not .*{shown}"
    with pytest.raises(FastRLError, match=f"environment 0, {cause}"):
        PPO(Faulty(replacing(position, value)), **QUICK).learn(8)
    with pytest.raises(FastRLError, match=f"runner_1, {cause}"):
        PPO(FaultyRace(position, value), **QUICK).learn(8)


@pytest.mark.parametrize("name", ["terminations", "truncations"])
def test_a_game_in_turns_has_its_flags_checked(name):
    game = pytest.importorskip("pettingzoo").make("aec", "classic/tictactoe-v3").unwrapped
    move = game.step

    def step(action):
        move(action)
        getattr(game, name)[game.agent_selection] = "False"

    game.step = step
    with pytest.raises(FastRLError, match=r"player_\d, step\(\): .* not 'False'"):
        PPO(game, **QUICK).learn(8)


@pytest.mark.parametrize("kind", [int, float, np.bool_, np.float32, np.atleast_1d, torch.tensor])
@pytest.mark.parametrize("ends", [False, True])
def test_flags_of_other_types_keep_their_meaning(kind, ends):
    listener = Listener()
    PPO(Faulty(replacing(2, kind(ends))), **QUICK).learn(8, listener)
    assert [episode.length for episode in listener.episodes] == ([7] if ends else [])


@pytest.mark.parametrize("self_play", [False, True])
def test_a_reward_of_none_is_called_none_among_several_agents(self_play):
    with pytest.raises(FastRLError, match="runner_1: the reward is None"):
        PPO(lambda: FaultyRace(1, None), self_play=self_play, n_envs=8, **QUICK).learn(64)


def test_a_reward_of_none_is_called_none():
    with pytest.raises(FastRLError, match=r"environment 0, step\(\): the reward is None"):
        PPO(Faulty(replacing(1, None)), **QUICK).learn(8)
    env = Faulty(replacing(1, [1.0, None]))
    env.reward, env.reward_space = [1.0, 2.0], Box(0, 9, (2,))
    with pytest.raises(FastRLError, match="the reward holds None"):
        PPO(env, **QUICK).learn(8)
