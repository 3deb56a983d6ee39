"""Two ranks against one, at the same work per rank, and an estimate for many ranks.

It launches the ranks itself, with the mpiexec that `fastrl train --workers` would use.
"""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import harness
import numpy as np

import fastrl
from fastrl._cli.mpi_launch import find_launcher
from fastrl._distributed.world import world
from fastrl._training.agent import internals_of

ENV = "LunarLander-v3"
SETTINGS = {"n_envs": 64, "n_steps": 64, "batch_size": 1024, "n_epochs": 4, "threads": 1}
ROUNDS, UPDATES_PER_ROUND = 20, 32
# Assumed, not measured: the latency of one message in seconds, and bytes a second for each rank.
NETWORKS = {"InfiniBand": (3e-6, 2e9), "Ethernet": (50e-6, 1e8)}


def timed(calls: list[float], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        calls.append(time.perf_counter() - started)
        return result

    return call


def sleep_until_all_are_here(everyone: Any) -> None:
    """A barrier that sleeps, because a spinning rank would slow the one that is being timed."""
    request = everyone.Ibarrier()
    while not request.Test():
        time.sleep(0.002)
    everyone.Barrier()


def measure() -> None:
    together = fastrl.PPO(ENV, **SETTINGS)
    with mock.patch.dict(os.environ, FASTRL_MPI="0"):
        alone = fastrl.PPO(ENV, **SETTINGS)
    comm = world()
    everyone = sys.modules["mpi4py.MPI"].COMM_WORLD
    reductions: list[float] = []
    comm.sum_gradient = timed(reductions, comm.sum_gradient)
    steps = UPDATES_PER_ROUND * SETTINGS["n_envs"] * SETTINGS["n_steps"]
    work = {
        "one": lambda: comm.rank or alone.learn(steps),
        "apart": lambda: alone.learn(steps),
        "together": lambda: together.learn(steps * comm.size),
    }
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(ROUNDS):
        for name, run in work.items():
            sleep_until_all_are_here(everyone)
            timed(seconds[name], run)()
    sleep_until_all_are_here(everyone)

    weights = internals_of(together).policy.actor.parameters.numpy()
    if any((other != weights).any() for other in everyone.allgather(weights)):
        raise SystemExit("the ranks' weights differ")
    message, idle = np.zeros_like(weights), []
    for _ in range(200):
        timed(idle, comm.sum)(message)
    by_rank = everyone.gather((seconds, sum(reductions), comm.seconds))
    if comm.rank:
        return

    harness.start(f"{ENV}, {SETTINGS}, {comm.describe()}")
    one = sum(seconds["one"])
    apart, both = (np.max([r[0][n] for r in by_rank], axis=0).sum() for n in ("apart", "together"))
    ratio, updates = comm.size * one / both, ROUNDS * UPDATES_PER_ROUND
    print(f"one rank: {ROUNDS * steps / one:,.0f} steps/s")
    print(
        f"{comm.size} ranks: {ratio:.2f}x{harness.verdict(ratio, 1.7 if comm.size == 2 else None)}"
    )
    print(f"{comm.size} processes that exchange nothing: {comm.size * one / apart:.2f}x")
    gradients, exchanges = (statistics.mean(r[part] for r in by_rank) / both for part in (1, 2))
    transfer = statistics.median(idle)
    print(
        f"the gradient's all-reduce: {gradients:.1%} of the time, waiting included; all exchanges:"
        f" {exchanges:.1%}\nits {message.nbytes:,} bytes take {transfer * 1e6:.0f} us when no rank"
        f" is late: {transfer * len(reductions) / both:.1%}"
    )
    small = (comm.propagator.exchanges - len(idle) - len(reductions)) / updates
    estimate(one / updates, ratio / comm.size, len(reductions) / updates, small, message.nbytes)


def estimate(compute: float, measured: float, reductions: float, small: float, size: int) -> None:
    """An all-reduce by halving and doubling costs 2 log2(n) latencies and twice its bytes.

    That cost is added to the time at the `measured` efficiency, which already includes waiting.
    """
    print(
        f"\nan update: {compute * 1e3:.1f} ms of compute, {reductions:.0f} all-reduces of the"
        f" gradient and {small:.0f} small exchanges\nestimated efficiency:"
    )
    for network, (latency, bandwidth) in NETWORKS.items():
        for scale in (1, 8):
            shares = []
            for ranks in (64, 1024):
                hops = 2 * math.log2(ranks) * latency
                overhead = (reductions + small) * hops + reductions * 2 * size / bandwidth
                work = scale * compute
                shares.append(f"{ranks} ranks {work / (work / measured + overhead):.0%}")
            print(f"  {network}, {scale}x the rows in a minibatch: {', '.join(shares)}")


if __name__ == "__main__":
    if world().size > 1:
        measure()
    else:
        sys.exit(subprocess.call([find_launcher(), "-n", "2", sys.executable, __file__]))
