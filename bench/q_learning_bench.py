"""DQN, QR-DQN and TQC against Stable-Baselines3 and sb3-contrib, at the same settings.

The figures are CPU time, on one core. Every setting that is not named here has its default, which
the libraries share.
"""

import time
from typing import Any, NamedTuple

import harness

import fastrl

TURNS = 5


class Race(NamedTuple):
    algo: str
    env: str
    peer: str
    turn_steps: int
    bar: float


RACES = [
    Race("DQN", "CartPole-v1", "stable_baselines3", 2000, 25),
    Race("QRDQN", "CartPole-v1", "sb3_contrib", 400, 15),
    Race("TQC", "Pendulum-v1", "sb3_contrib", 120, 15),
]


def seconds_per_step(agent: Any, steps: int, **options: Any) -> float:
    started = time.process_time()
    agent.learn(steps, **options)
    return (time.process_time() - started) / steps


def run(race: Race) -> None:
    if (library := harness.peer(race.peer)) is None:
        return
    shared = {"seed": 0, "device": "cpu"}
    agents = {
        name: getattr(fastrl, race.algo)(
            race.env, net_arch=[64, 64], threads=1, preset=False, env_backend=backend, **shared
        )
        for name, backend in (("fastrl", "native"), ("fastrl on Gymnasium", "gymnasium"))
    }
    model = getattr(library, race.algo)(
        "MlpPolicy", race.env, policy_kwargs={"net_arch": [64, 64]}, **shared
    )
    turns: dict[str, list[float]] = {name: [] for name in (*agents, race.peer)}
    for _ in range(1 + TURNS):
        for name, agent in agents.items():
            turns[name].append(seconds_per_step(agent, race.turn_steps))
        turns[race.peer].append(seconds_per_step(model, race.turn_steps, reset_num_timesteps=False))
    # The first turn has the random steps before training starts.
    seconds = {name: sum(times[1:]) / TURNS for name, times in turns.items()}
    title = f"{race.algo} on {race.env}, 64-64: time per step of {TURNS * race.turn_steps:,}"
    harness.report(title, seconds, {race.peer: race.bar})


def main() -> None:
    harness.hold_to_one_core()
    harness.start("Q-learning, one thread")
    for race in RACES:
        run(race)


if __name__ == "__main__":
    main()
