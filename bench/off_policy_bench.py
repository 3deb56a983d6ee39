"""SAC on Pendulum, one update a step: against Stable-Baselines3 and SBX, and against sgemm."""

from functools import partial
from itertools import pairwise

import harness
import trainers

import fastrl

ENV, TURN, TURNS = "Pendulum-v1", 1000, 12
SETTINGS = {"batch_size": 100, "learning_rate": 1e-3, "seed": 0, "device": "cpu"}
BARS = {"stable_baselines3": 25, "sbx": 8}


def against_peers() -> None:
    fastrl_settings = {"net_arch": [64, 64], "threads": 1, "preset": False, **SETTINGS}
    contenders = {
        name: partial(
            trainers.fastrl_turn, fastrl.SAC(ENV, env_backend=backend, **fastrl_settings), TURN
        )
        for name, backend in (("fastrl", "native"), ("fastrl on Gymnasium", "gymnasium"))
    }
    for name in BARS:
        if library := harness.peer(name):
            model = library.SAC("MlpPolicy", ENV, policy_kwargs={"net_arch": [64, 64]}, **SETTINGS)
            contenders[name] = partial(trainers.peer_turn, model, TURN)
    # The first turn has the random steps, and JAX's compiling. A random policy scores about -1,200.
    curves = trainers.take_turns(contenders, TURNS, learnt=-900, warm_up_turns=1)
    seconds = {name: curve[-1][0] / (TURN * TURNS) for name, curve in curves.items()}
    harness.report(f"64-64, batch 100: time per step of {TURN * TURNS:,}", seconds, BARS)
    print("  returns: " + ", ".join(f"{name} {curve[-1][1]:.0f}" for name, curve in curves.items()))


def against_sgemm() -> None:
    agent = fastrl.SAC(ENV, net_arch=[256, 256], batch_size=256, threads=1, preset=False).learn(200)
    actor, critic = (
        sum(a * b for a, b in pairwise(s)) for s in ((3, 256, 256, 2), (4, 256, 256, 1))
    )
    # The actor goes forward twice and back once. Each critic goes forward three times, back to its
    # weights once, and back to its inputs once. The way back to the weights is two products.
    flops = 2 * 256 * (4 * actor + 2 * 6 * critic)
    steps = 20
    seconds, share = harness.against_sgemm(lambda: agent.learn(steps), flops * steps, bar=60)
    print("\n256-256, batch 256")
    print(f"  {1e3 * seconds / steps:.2f} ms a step at {flops / 1e6:.0f} Mflop: {share}")


def main() -> None:
    harness.hold_to_one_core()
    harness.start(f"SAC on {ENV}, one thread")
    against_peers()
    against_sgemm()


if __name__ == "__main__":
    main()
