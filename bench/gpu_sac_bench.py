"""SAC on Pendulum at the defaults that it shares with Stable-Baselines3, both on one GPU."""

from functools import partial
from typing import Any

import gpu_race
import harness
import trainers

import fastrl

ENV, PEER, BAR = "Pendulum-v1", "stable_baselines3", 8


def peer_turn(model: Any, steps: int) -> gpu_race.Turn:
    before = gpu_race.steps_taken(model.critic.optimizer)
    score = trainers.peer_turn(model, steps)
    return gpu_race.Turn(score, gpu_race.steps_taken(model.critic.optimizer) - before)


def main() -> None:
    device = gpu_race.start(__doc__, f"SAC on {ENV}; the score is the return")
    # The untimed warm-up turn must cover the 100 random steps and the first episode's 200.
    steps = 500 if device == "cuda" else 200
    # The second agent steps the peer's environment, to show how much the native one contributes.
    agents = {
        name: fastrl.SAC(ENV, preset=False, device=device, env_backend=backend)
        for name, backend in (("fastrl", "auto"), ("fastrl on Gymnasium", "gymnasium"))
    }
    contenders = {
        name: partial(gpu_race.fastrl_turn, agent, steps) for name, agent in agents.items()
    }
    if library := harness.peer(PEER):
        model = library.SAC("MlpPolicy", ENV, device=device, seed=0)
        print(f"{PEER} {library.__version__} on {model.device}")
        contenders[PEER] = partial(peer_turn, model, steps)

    results = gpu_race.race(contenders, device)
    gpu_race.report("256-256, batch 256", results, steps, {PEER: gpu_race.on_gpu(device, BAR)})
    gpu_race.describe(agents["fastrl"].backend)
    # So few episodes cannot show learning, so the check is one gradient step for each step.
    gpu_race.conclude(gpu_race.problems(results, steps, learnt=None))


if __name__ == "__main__":
    main()
