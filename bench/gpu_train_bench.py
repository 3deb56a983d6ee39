"""PPO's steps a second on thousands of native landers and CartPoles, the latter against JAX."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import gpu_race
import harness

import fastrl

UPDATES_A_TURN, EPOCHS, MINIBATCHES, SMOKE_ENVS = 10, 4, 8, 32


class Task(NamedTuple):
    env: str
    n_envs: int
    n_steps: int
    learnt: float
    """A return that training must reach. Random policies score about -180 and 22."""
    bar: float
    """The target speed, in millions of steps a second."""
    settings: Mapping[str, Any] = {}
    """Settings that are not given come from the preset, unless it is turned off."""
    jax_bar: float | None = None


LANDER = Task("LunarLander-v3", n_envs=4096, n_steps=128, learnt=-50, bar=10)
CARTPOLE = Task(
    "CartPole-v1",
    n_envs=16_384,
    n_steps=64,
    learnt=150,
    bar=50,
    # JAX must have the same settings, so none is left to the preset.
    settings={
        "preset": False,
        "learning_rate": 1e-3,
        "gamma": 0.98,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "vf_coef": 0.5,
        "ent_coef": 0.01,
        "max_grad_norm": 0.5,
    },
    jax_bar=3,
)


def jax_contenders(settings: Mapping[str, Any], device: str) -> dict[str, gpu_race.Contender]:
    if not (harness.peer("jax") and harness.peer("optax")):
        return {}
    import jax_ppo

    contender = jax_ppo.contender(settings, UPDATES_A_TURN, device)
    return {} if contender is None else {"JAX": contender}


def measure(task: Task, device: str) -> list[str]:
    """Prints the task's figures, and returns any reasons why they do not count."""
    n_envs = task.n_envs if device == "cuda" else SMOKE_ENVS
    rollout = n_envs * task.n_steps
    steps = UPDATES_A_TURN * rollout
    settings = {
        "n_envs": n_envs,
        "n_steps": task.n_steps,
        "batch_size": rollout // MINIBATCHES,
        "n_epochs": EPOCHS,
        "net_arch": (64, 64),
        "activation": "tanh",
        **task.settings,
    }
    # Without a total, the preset's schedules would start again in every turn.
    total = (1 + gpu_race.TURNS) * steps
    agent = fastrl.PPO(task.env, device=device, total_timesteps=total, **settings)
    contenders, peers = {"fastrl": partial(gpu_race.fastrl_turn, agent, steps)}, {}
    if task.jax_bar is not None:
        contenders |= jax_contenders(settings, device)
        peers["JAX"] = gpu_race.on_gpu(device, task.jax_bar)

    results = gpu_race.race(contenders, device)
    gpu_race.report(f"{task.env}, {n_envs:,} x {task.n_steps} steps", results, steps, peers)
    gpu_race.describe(agent.backend)
    rate = steps / results["fastrl"].seconds / 1e6
    verdict = harness.verdict(rate, gpu_race.on_gpu(device, task.bar), unit="M")
    print(f"  {task.env}: {rate:.2f}M steps/s{verdict}")
    gradient_steps = UPDATES_A_TURN * EPOCHS * MINIBATCHES
    problems = gpu_race.problems(results, gradient_steps, gpu_race.on_gpu(device, task.learnt))
    return [f"on {task.env}, {p}" for p in gpu_race.unfused(agent.backend, device) + problems]


def main() -> None:
    title = f"PPO, 64-64, {EPOCHS} epochs of {MINIBATCHES} minibatches; the score is the return"
    device = gpu_race.start(__doc__, title)
    gpu_race.conclude(measure(LANDER, device) + measure(CARTPOLE, device))


if __name__ == "__main__":
    main()
