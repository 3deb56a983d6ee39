"""Shared code of the GPU training benchmarks: timed turns, and checks that a time is valid.

On the CPU, these benchmarks are small smoke runs that judge neither speed nor learning.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import harness
import torch
import trainers

TURNS = 4
_BACKEND_KEYS = ("device", "env_backend", "net_backend", "collector", "update")


class Turn(NamedTuple):
    score: float
    """How well the policy does by the end of the turn."""
    gradient_steps: int
    """The gradient steps that the contender itself counted in this turn."""


# Trains for one more turn.
Contender = Callable[[], Turn]


class Result(NamedTuple):
    seconds: float
    """The mean time of a turn."""
    score: float
    gradient_steps: int
    """The sum over the timed turns."""


def start(description: str | None, title: str) -> str:
    """Prints the heading, and returns the device that the command line asks for."""
    device = harness.asked_device(description)
    harness.start(title, device)
    if device == "cpu":
        print("This is a small smoke run with no verdict. The benchmark needs --device cuda.")
    return device


def on_gpu(device: str, bar: float) -> float | None:
    """Returns the target figure on a GPU, and None for a smoke run on the CPU."""
    return bar if device == "cuda" else None


def fastrl_turn(agent: Any, steps: int) -> Turn:
    reports = list(agent.iterate(steps))
    return Turn(reports[-1]["episode_return"], sum(report["gradient_steps"] for report in reports))


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    """Reads Adam's own count, so that a peer's work is observed and not assumed."""
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def race(contenders: Mapping[str, Contender], device: str) -> dict[str, Result]:
    """Each contender's first turn is not timed, since it compiles, captures and allocates."""
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}

    def finish_turn(name: str) -> float:
        turns[name].append(turn := contenders[name]())
        if device == "cuda":
            torch.cuda.synchronize()
        return turn.score

    # `problems` judges the learning later, so that a failure does not hide the times.
    waiting = {name: partial(finish_turn, name) for name in contenders}
    curves = trainers.take_turns(waiting, TURNS, learnt=-math.inf, warm_up_turns=1)
    return {
        name: Result(seconds / TURNS, score, sum(turn.gradient_steps for turn in turns[name][1:]))
        for name, (*_, (seconds, score)) in curves.items()
    }


def report(
    title: str, results: Mapping[str, Result], steps: int, peers: Mapping[str, float | None]
) -> None:
    """A turn has `steps` steps. `peers` holds the speed-up wanted over each, if there is one."""
    seconds = {name: result.seconds for name, result in results.items()}
    bars = {name: bar for name, bar in peers.items() if bar is not None}
    harness.report(f"{title}: time for {steps:,} steps", seconds, bars)
    for name, result in results.items():
        rate, work = steps / result.seconds, f"{result.gradient_steps:,} gradient steps"
        print(f"  {name}: {rate:,.0f} steps/s, {work} in {TURNS} turns, score {result.score:.2f}")
    for name in peers.keys() - results.keys():
        print(f"  {name}: NOT RUN, so there is no comparison with it")


def describe(backend: Mapping[str, Any]) -> None:
    """Prints `agent.backend`, or the same keys of a run's summary."""
    print("  fastrl's " + ", ".join(f"{key} {backend[key]}" for key in _BACKEND_KEYS))
    for sentence in backend["fallbacks"]:
        print(f"  fallback: {sentence}")


def unfused(backend: Mapping[str, Any], device: str) -> list[str]:
    """Lists the parts that fell back, whose times must not be reported as the fused kernels'."""
    parts = ("collector", "update") if device == "cuda" else ()
    return [f"fastrl's {part} is not fused" for part in parts if backend[part] != "fused"]


def problems(results: Mapping[str, Result], gradient_steps: int, learnt: float | None) -> list[str]:
    """Lists who did not take `gradient_steps` in each turn, or scored below `learnt`."""
    found, expected = [], TURNS * gradient_steps
    for name, result in results.items():
        if result.gradient_steps != expected:
            found.append(f"{name} took {result.gradient_steps:,} gradient steps, not {expected:,}")
        if learnt is not None and not result.score >= learnt:
            found.append(f"{name} has not learnt: it scores {result.score:.2f}, below {learnt:g}")
    return found


def conclude(found: list[str]) -> None:
    if found:
        raise SystemExit(f"these times do not count: {'; '.join(dict.fromkeys(found))}")
