"""TRPO against sb3-contrib's and A2C against Stable-Baselines3's, at the RL Zoo's settings."""

import harness
import trainers

TRPO_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "n_critic_updates": 15}
A2C_CARTPOLE = {"n_steps": 5}


def main() -> None:
    harness.start("TRPO and A2C end to end, one thread")
    for backend, bar in (("native", 20), ("gymnasium", None)):
        # Random policies score about -1,200 and 22.
        trainers.race(
            "Pendulum-v1",
            backend,
            TRPO_PENDULUM,
            30,
            -900,
            bar,
            trainers.Match("TRPO", ("sb3_contrib",), 2),
        )
        trainers.race(
            "CartPole-v1",
            backend,
            A2C_CARTPOLE,
            25,
            100,
            bar,
            trainers.Match("A2C", n_envs=8, rollouts_a_turn=100),
        )


if __name__ == "__main__":
    main()
