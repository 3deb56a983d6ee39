"""Learning from pixels, in a game that two cores finish in under a minute.

The frames, the network and the frame stack are those of Atari. A ball falls at a slant and bounces
off the walls, and the paddle is too slow to follow it. So the agent must see where the ball is
heading. A catch scores 1 and a miss scores 0.
"""

import argparse
import time

import gymnasium
import numpy as np

import fastrl

CELLS, CELL = 12, 7
BALL_SPEED = 2


class Catch(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * CELL, CELLS * CELL), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(CELLS), CELLS // 2
        self.drift = self.np_random.choice([-BALL_SPEED, BALL_SPEED])
        return self._frame(), {}

    def step(self, action: int) -> tuple:
        self.paddle = np.clip(self.paddle + action - 1, 1, CELLS - 2)
        if not 0 <= self.column + self.drift < CELLS:
            self.drift = -self.drift
        self.row, self.column = self.row + 1, self.column + self.drift
        has_landed = self.row == CELLS - 1
        is_caught = has_landed and abs(self.column - self.paddle) <= 1
        return self._frame(), float(is_caught), has_landed, False, {}

    def _frame(self) -> np.ndarray:
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self.paddle - 1 : self.paddle + 2] = 128
        cells[self.row, self.column] = 255
        return cells.repeat(CELL, 0).repeat(CELL, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_288)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    for seed in args.seeds:
        agent = fastrl.PPO(
            Catch,
            frame_stack=4,
            net_arch=[],
            n_envs=16,
            n_steps=32,
            batch_size=128,
            n_epochs=3,
            learning_rate=5e-4,
            ent_coef=0.01,
            max_episode_steps=CELLS,
            threads=args.threads,
            seed=seed,
        )
        untrained = fastrl.evaluate(agent, episodes=200, deterministic=False).mean
        started, cpu_started = time.perf_counter(), time.process_time()
        agent.learn(args.steps)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        print(
            f"seed {seed}: catches {fastrl.evaluate(agent, episodes=200).mean:.0%} of 200 balls"
            f" (untrained {untrained:.0%}) after {args.steps:,} steps, in {seconds:.0f} s"
            f" ({cpu_seconds:.0f} s of CPU time)"
        )


if __name__ == "__main__":
    main()
