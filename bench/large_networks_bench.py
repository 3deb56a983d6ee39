"""SAC and TD3 at their defaults on Pendulum, against Stable-Baselines3, both on two cores.

Where the processor has AVX512-BF16, fastrl also trains with bfloat16=True.
"""

from functools import partial

import harness
import torch
import trainers

import fastrl
from fastrl._utils.extension import core

ENV, THREADS, TURN, TURNS, BAR = "Pendulum-v1", 2, 200, 15, 4
SETTINGS = {"seed": 0, "device": "cpu"}


def compare(algo: str) -> None:
    make = partial(getattr(fastrl, algo), ENV, threads=THREADS, preset=False, **SETTINGS)
    contenders = {"fastrl": partial(trainers.fastrl_turn, make(), TURN)}
    if core.has_bfloat16():
        contenders["fastrl with bfloat16"] = partial(
            trainers.fastrl_turn, make(bfloat16=True), TURN
        )
    if library := harness.peer("stable_baselines3"):
        model = getattr(library, algo)("MlpPolicy", ENV, **SETTINGS)
        contenders["stable_baselines3"] = partial(trainers.peer_turn, model, TURN)
    # The first turn has the random steps. This is too short to learn, so it only rules out a
    # policy that is much worse than a random one, which scores about -1,200.
    curves = trainers.take_turns(contenders, TURNS, learnt=-1600, warm_up_turns=1)
    seconds = {name: curve[-1][0] / (TURN * TURNS) for name, curve in curves.items()}
    title = f"{algo}: time per step of {TURN * TURNS:,}"
    harness.report(title, seconds, {"stable_baselines3": BAR})
    print("  returns: " + ", ".join(f"{name} {curve[-1][1]:.0f}" for name, curve in curves.items()))


def main() -> None:
    harness.start(f"The default networks on {ENV}, {THREADS} threads")
    torch.set_num_threads(THREADS)
    if not core.has_bfloat16():
        print("skipped: bfloat16 needs a processor with AVX512-BF16")
    for algo in ("SAC", "TD3"):
        compare(algo)


if __name__ == "__main__":
    main()
