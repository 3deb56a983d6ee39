"""A grid world as a `CompiledEnv`: fetch the key and reach the door, with masks for the walls.

python examples/grid_world.py
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import fastrl

MAP = [
    "#########",
    "#...#...#",
    "#.#.#.#.#",
    "#.#...#.#",
    "#.###.#.#",
    "#.......#",
    "#########",
]
WALLS = np.array([[cell == "#" for cell in row] for row in MAP])
FLOOR = np.argwhere(~WALLS)
DOOR = (1, 7)
KEY = (1, 1)
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]


class KeyAndDoor(fastrl.envs.CompiledEnv):
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 6}  # noqa: RUF012
    observation_space = Box(0, 1, (WALLS.size + 1,))
    action_space = Discrete(len(MOVES))
    max_episode_steps = 60

    slip: float = 0.1  # How often a move fails.

    row: int
    column: int
    has_key: bool

    def reset_state(self, rng: np.random.Generator) -> None:
        self.row, self.column = rng.choice(FLOOR)
        self.has_key = False

    def is_open(self, move: int) -> bool:
        down, right = MOVES[move]
        return not WALLS[self.row + down, self.column + right]

    def action_masks(self) -> list[bool]:
        return [self.is_open(move) for move in range(len(MOVES))]

    def step_state(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        if self.is_open(action) and rng.random() >= self.slip:
            self.row += MOVES[action][0]
            self.column += MOVES[action][1]
        here = (self.row, self.column)
        if here == KEY and not self.has_key:
            self.has_key = True
            return 0.5, False
        if here == DOOR and self.has_key:
            return 1.0, True
        return -0.01, False

    def observe(self) -> tuple[np.ndarray, bool]:
        position = np.zeros(WALLS.shape)
        position[self.row, self.column] = 1
        return position, self.has_key

    def render(self) -> str | np.ndarray:
        """Only the interpreter renders, so this may use any Python."""
        cells = np.array([list(row) for row in MAP])
        cells[DOOR] = "D"
        if not self.has_key:
            cells[KEY] = "k"
        cells[self.row, self.column] = "@"
        if self.render_mode == "ansi":
            return "\n".join("".join(row) for row in cells)
        colours = {
            "#": (60, 60, 60),
            ".": (240, 240, 240),
            "D": (150, 90, 40),
            "k": (230, 190, 0),
            "@": (30, 90, 220),
        }
        image = np.array([[colours[cell] for cell in row] for row in cells], np.uint8)
        return image.repeat(32, axis=0).repeat(32, axis=1)


gymnasium.register("KeyAndDoor-v0", KeyAndDoor)


def train(timesteps: int = 102_400) -> fastrl.PPO:
    agent = fastrl.PPO(KeyAndDoor, n_envs=16, n_steps=128, batch_size=256, ent_coef=0.01, seed=0)
    agent.learn(timesteps)
    return agent


if __name__ == "__main__":
    print(fastrl.evaluate(train()))
