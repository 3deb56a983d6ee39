"""Tasks that PPO fails without one feature, and the settings that solve each.

    python examples/hard_tasks.py memory

Importing this registers its environments, so from this folder the command line takes them too:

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
    """Only the cart's position and the pole's angle show, so the velocities take memory."""
    env = gymnasium.make("CartPole-v1", **options).unwrapped
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)


class Quiz(gymnasium.Env):
    """Ten questions, one a step. Subclasses ask them, and mark the answers."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), {}

    def step(self, action: Any) -> Step:
        reward, self.asked = self.mark(action), self.asked + 1
        return self.ask(), reward, self.asked == 10, False, {}


class Bars(Quiz):
    """Is the bar, somewhere in a noisy image, level or upright?"""

    observation_space, action_space = Box(0, 255, (16, 16, 3), np.uint8), Discrete(2)

    def ask(self) -> Any:
        image = self.np_random.integers(96, size=(16, 16, 3), dtype=np.uint8)
        self.answer, (row, column) = self.np_random.integers(2), self.np_random.integers(12, size=2)
        image[row : row + 1 + 4 * self.answer, column : column + 5 - 4 * self.answer] = 255
        return image

    def mark(self, action: Any) -> float:
        return float(action == self.answer)


class Windfall(Quiz):
    """Naming the cue earns 1, beside a windfall of up to 100 either way that only the state shows.

    The last step takes the windfalls back, so that the return counts the right answers.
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
    """Set two switches and a dial as shown. Each of the three has a reward of its own."""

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
    without: dict[str, Any]
    """What takes the feature away. With no steps, that is an untrained policy."""


COMMON = {
    "n_envs": 16,
    "n_steps": 64,
    "batch_size": 256,
    "n_epochs": 4,
    "learning_rate": "lin_0.003",
}
# An answer has no bearing on later questions.
QUIZ = COMMON | {"gamma": 0, "normalize_value": True}
SCALED = COMMON | {"normalize_obs": True, "normalize_value": True}
TASKS = {
    "memory": Task(
        "BlindCartPole-v0",
        153_600,
        SCALED | {"rnn": "lstm", "rnn_size": 32, "sequence_length": 16, "gamma": 0.98},
        {"rnn": None},
    ),
    "masks": Task(TAXI, 0, {}, {"use_masks": False}),
    "images": Task(
        "Bars-v0", 20_480, QUIZ | {"learning_rate": "lin_0.001", "batch_size": 128}, {"cnn": False}
    ),
    "critic": Task(
        "Windfall-v0",
        20_480,
        QUIZ | {"central_critic": True},
        {"env": "WindfallUnseen-v0", "central_critic": False},
    ),
    "spaces": Task("Dials-v0", 20_480, QUIZ, {"steps": 0}),
    "agents": Task("mpe2:mpe/simple_spread-v4", 0, {}, {"steps": 0}),
    "self-play": Task("classic/tictactoe-v3", 0, {}, {"promotion_score": 2}),
}


def train(task: Task, seed: int = 0, **changes: Any) -> fastrl.PPO:
    settings = {"env": task.env, "steps": task.steps, "threads": 1} | task.settings | changes
    steps, agent = (
        settings.pop("steps"),
        fastrl.PPO(seed=seed, **{n: v for n, v in settings.items() if n != "steps"}),
    )
    return agent.learn(steps) if steps else agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", choices=TASKS)
    print(fastrl.evaluate(train(TASKS[parser.parse_args().task])))
