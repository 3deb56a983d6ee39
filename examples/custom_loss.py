"""Trains CartPole with a custom loss: PPO's loss plus a penalty for pushing the cart to the left.

Only the loss function goes through autograd. The network stays on the compiled backend.
"""

import gymnasium
import numpy as np
from torch import Tensor

import fastrl


def shy_of_the_left(outputs: dict[str, Tensor], batch: dict[str, Tensor], loss: Tensor) -> Tensor:
    return loss + 2 * outputs["policy"].softmax(1)[:, 0].mean()


def share_of_left_pushes(agent: fastrl.PPO) -> float:
    starts = np.array([gymnasium.make("CartPole-v1").reset(seed=seed)[0] for seed in range(100)])
    return float((agent.predict(starts)[0] == 0).mean())


if __name__ == "__main__":
    for loss in (None, shy_of_the_left):
        agent = fastrl.PPO("CartPole-v1", loss=loss, preset=True).learn(20_480)
        print(
            f"{share_of_left_pushes(agent):.0%} of first pushes go left: {fastrl.evaluate(agent)}"
        )
