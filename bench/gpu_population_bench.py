"""2,048 PPO agents on CartPole, each for 500,000 steps, as one `fastrl.Population`.

The time includes making the members, and the kernels' checks on first use. The settings are those
of CleanRL's PPO for classic control, whose rollouts and minibatches are very small.
"""

import time
from statistics import fmean

import gpu_race
import harness
import torch

import fastrl

MEMBERS, TIMESTEPS, MOST_SECONDS, LEAST_RETURN = 2048, 500_000, 20, 400
SETTINGS = {
    "preset": False,
    "n_envs": 4,
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 128,
    "learning_rate": "lin_0.00025",
    "ent_coef": 0.01,
    "clip_range_vf": 0.2,
}


def main() -> None:
    device = gpu_race.start(__doc__, "A population of PPO agents on CartPole-v1")
    members, timesteps = (MEMBERS, TIMESTEPS) if device == "cuda" else (4, 2048)
    started = time.perf_counter()
    population = fastrl.Population(
        fastrl.PPO, "CartPole-v1", seeds=range(members), device=device, **SETTINGS
    )
    made = time.perf_counter() - started
    population.learn(timesteps)
    seconds = time.perf_counter() - started

    last = population[-1]
    gpu_race.describe(last.backend)
    problems = gpu_race.unfused(last.backend, device)
    problems += [f"member {index} failed: {error}" for index, error in population.errors.items()]
    alone = fastrl.PPO("CartPole-v1", seed=members - 1, device=device, **SETTINGS).learn(timesteps)
    if not all(map(torch.equal, last.state_dict().values(), alone.state_dict().values())):
        problems.append("the last member differs from the agent that trained alone")
    score = fmean(report["episode_return"] for report in population.reports if report)
    if device == "cuda" and score < LEAST_RETURN:
        problems.append(f"the members have not learnt: they score {score:.0f}")

    bar = harness.verdict(seconds, gpu_race.on_gpu(device, MOST_SECONDS), at_most=True, unit=" s")
    rate = members * last.num_timesteps / seconds
    print(f"{members:,} agents of {timesteps:,} steps: {seconds:.1f} s, {rate:,.0f} steps/s{bar}")
    print(f"  making them took {made:.1f} s of that; mean return {score:.0f}")
    gpu_race.conclude(problems)


if __name__ == "__main__":
    main()
