"""Scripts and environments that fail on some rank, and must end the job."""

import signal
import sys
import time

import gymnasium

import fastrl
from fastrl._distributed.world import world

from support.toy_envs import Counter, Faulty, explode


def raise_in_the_loop():
    """Rank 0 then waits in a call of its own, where it hears nothing."""
    agent = fastrl.PPO(Counter(), n_steps=16, batch_size=8, net_arch=[8], threads=1)
    everyone = sys.modules["mpi4py.MPI"].COMM_WORLD
    for _ in agent.iterate(1e9):
        if world().rank == 1:
            explode(None)
        everyone.Barrier()


def raise_before_mpi_starts():
    if world().rank == 1:
        explode(None)
    fastrl.PPO(Counter()).learn(1e9)


def raise_everywhere():
    fastrl.PPO(Counter(), gama=0.9)


def exit_early():
    agent = fastrl.PPO(Counter())
    if world().rank == 1:
        sys.exit()
    agent.learn(1e9)


def _failing_on_rank_1(fault):
    return lambda: Faulty(fault, at=100 if world().rank == 1 else 0)


gymnasium.register("Explodes-v0", _failing_on_rank_1(explode))
gymnasium.register("IsKilled-v0", _failing_on_rank_1(lambda _: signal.raise_signal(signal.SIGKILL)))
gymnasium.register(
    "ExplodesUnheard-v0",
    lambda: Faulty(explode if world().rank else lambda _: time.sleep(1000), at=100),
)

if __name__ == "__main__":
    globals()[sys.argv[1]]()
