"""Example tasks that each need one advanced feature, with PPO settings that solve them.

    python examples/hard_tasks.py memory

Importing this module registers its environments. To train on them from the command line, run a
command like this in the examples folder:

    fastrl train --env hard_tasks:BlindCartPole-v0 --rnn lstm
"""

import argparse
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import fastrl

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


def blind_cartpole(**options: Any) -> gymnasium.Env:
    """CartPole without the velocities, which a recurrent policy must infer from past steps."""
    env = gymnasium.make("CartPole-v1", **options).unwrapped
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)


class Quiz(gymnasium.Env):
    """An episode of ten questions, one at each step. Subclasses implement `ask` and `mark`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), {}

    def step(self, action: Any) -> Step:
        reward, self.asked = self.mark(action), self.asked + 1
        return self.ask(), reward, self.asked == 10, False, {}


class Bars(Quiz):
    """The agent must say whether a black or white bar in a noisy image is level or upright."""

    observation_space, action_space = Box(0, 255, (16, 16, 3), np.uint8), Discrete(2)

    def ask(self) -> Any:
        image = self.np_random.integers(80, 176, size=(16, 16, 3), dtype=np.uint8)
        self.answer, (row, column) = self.np_random.integers(2), self.np_random.integers(12, size=2)
        image[row : row + 1 + 4 * self.answer, column : column + 5 - 4 * self.answer] = (
            255 * self.np_random.integers(2)
        )
        return image

    def mark(self, action: Any) -> float:
        return float(action == self.answer)


class Windfall(Quiz):
    """Choosing the action that matches the cue earns 1, but a large random windfall hides that.

    The windfalls so far add up to between -100 and 100. Only the privileged state shows the next
    windfall, so only a central critic can predict it. The last step takes the windfalls back, so
    the return is the number of right answers.
    """

    observation_space = Dict(cue=Discrete(4), state=Box(-1, 1, (1,)))
    action_space = Discrete(4)

    def ask(self) -> Any:
        self.cue, self.luck = self.np_random.integers(4), self.np_random.uniform(-1, 1)
        self.owed = self.owed if self.asked else 0.0
        self.luck = -self.owed if self.asked == 9 else self.luck - self.owed
        self.owed += self.luck
        return {"cue": self.cue, "state": np.float32([self.luck / 2])}

    def mark(self, action: Any) -> float:
        return float(action == self.cue) + 100 * self.luck


def windfall_unseen() -> gymnasium.Env:
    return gymnasium.wrappers.FilterObservation(Windfall(), ["cue"])


class Dials(Quiz):
    """The agent must set two switches and a dial as observed. Each has its own reward component."""

    observation_space = action_space = Dict(switches=MultiDiscrete([3, 4]), dial=Box(-1, 1, (1,)))
    reward_space = Box(-1, 1, (3,))

    def ask(self) -> Any:
        rng = self.np_random
        self.goal = {"switches": rng.integers([3, 4]), "dial": np.float32(rng.uniform(-1, 1, 1))}
        return self.goal

    def mark(self, action: Any) -> Any:
        missed = abs(action["dial"] - self.goal["dial"])
        return np.concatenate([action["switches"] == self.goal["switches"], 1 - missed])


gymnasium.register("BlindCartPole-v0", blind_cartpole, max_episode_steps=500)
gymnasium.register("Bars-v0", Bars)
gymnasium.register("Windfall-v0", Windfall)
gymnasium.register("WindfallUnseen-v0", windfall_unseen)
gymnasium.register("Dials-v0", Dials)
TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


class Task(NamedTuple):
    env: str
    steps: int
    settings: dict[str, Any]
    """PPO's settings. They override the environment's preset, if it has a preset."""
    without: dict[str, Any] | None
    """The settings that turn the feature off, or `None` if there is no such comparison."""


STEPS = {"n_envs": 32, "n_steps": 32, "batch_size": 256, "n_epochs": 4, "normalize_value": True}
# An answer does not affect later questions, so the discount is 0.
QUIZ = STEPS | {"gamma": 0, "learning_rate": "lin_0.003"}
REMEMBERING = STEPS | {"rnn": "lstm", "sequence_length": 16, "net_arch": [64], "gamma": 0.98}
REMEMBERING |= {"learning_rate": "lin_0.002", "ent_coef": 0.01, "normalize_obs": True}
LOOKING = QUIZ | {"learning_rate": "lin_0.001", "batch_size": 128}
UNSEEN = {"env": "WindfallUnseen-v0", "central_critic": False}
TASKS = {
    "memory": Task("BlindCartPole-v0", 153_600, REMEMBERING, {"rnn": None, "sequence_length": 32}),
    "masks": Task(TAXI, 153_600, {}, {"use_masks": False}),
    "images": Task("Bars-v0", 20_480, LOOKING, {"cnn": False, "normalize_obs": True}),
    "critic": Task("Windfall-v0", 20_480, QUIZ | {"central_critic": True}, UNSEEN),
    "spaces": Task("Dials-v0", 20_480, QUIZ, None),
    "agents": Task("mpe2:mpe/simple_spread-v4", 307_200, {"central_critic": True}, None),
    "self-play": Task("classic/tictactoe-v3", 204_800, {}, None),
}


def make(task: Task, **changes: Any) -> fastrl.PPO:
    return fastrl.PPO(**{"env": task.env, "threads": 1} | task.settings | changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", choices=TASKS)
    task = TASKS[parser.parse_args().task]
    print(fastrl.evaluate(make(task).learn(task.steps)))
