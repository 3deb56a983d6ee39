"""GAE against a NumPy loop, TorchRL, Numba and a plain copy, on one thread.

With --device cuda: against a torch loop and a copy on the GPU.
"""

import tracemalloc
from collections.abc import Callable
from functools import partial

import harness
import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from fastrl import ops

GAMMA, LAMBDA = 0.99, 0.95
NUMPY, TORCHRL, NUMBA, NUMBA_TUNED = "NumPy loop", "TorchRL", "Numba loop", "Numba loop, hand-tuned"
BARS = {
    (2048, 1): {NUMPY: 50, TORCHRL: 20},
    (1024, 16): {NUMPY: 50, TORCHRL: 20},
    (128, 1024): {NUMBA: 2},
}
WIDE = (256, 16384)
TORCH = "torch loop"
GPU_BARS = {(2048, 1): {}, (1024, 16): {}, (128, 4096): {TORCH: 50}}
GPU_WIDE, GPU_SHARE_OF_A_COPY = (1024, 65536), 70
Pair = tuple[np.ndarray, np.ndarray]


def make_rollout(steps: int, envs: int) -> list[torch.Tensor]:
    """A rollout that every peer can express: no truncations, and next_values follow values."""
    rewards, values = torch.randn(steps, envs), torch.randn(steps + 1, envs)
    terminated = torch.rand(steps, envs) < 0.01
    return [rewards, values[:-1].clone(), values[1:].clone(), terminated, terminated & False]


def numpy_loop(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray
) -> Pair:
    """Stable-Baselines3's method: Python over time, NumPy over environments, float flags."""
    advantages = np.empty_like(rewards)
    trace = 0.0
    for t in reversed(range(len(rewards))):
        alive = 1.0 - dones[t]
        error = rewards[t] + GAMMA * next_values[t] * alive - values[t]
        advantages[t] = trace = error + GAMMA * LAMBDA * alive * trace
    return advantages, advantages + values


def scalar_loop(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> Pair:
    """The definition, in memory order, as one would write it for Numba."""
    advantages, returns = np.empty_like(rewards), np.empty_like(rewards)
    trace = np.zeros(rewards.shape[1], rewards.dtype)
    for t in range(rewards.shape[0] - 1, -1, -1):
        for n in range(rewards.shape[1]):
            alive = 1.0 - terminated[t, n]
            error = rewards[t, n] + GAMMA * next_values[t, n] * alive - values[t, n]
            trace[n] = error + GAMMA * LAMBDA * alive * (1.0 - truncated[t, n]) * trace[n]
            advantages[t, n] = trace[n]
            returns[t, n] = trace[n] + values[t, n]
    return advantages, returns


def tuned_scalar_loop(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> Pair:
    """The same with every constant in float32, so that nothing is widened to float64."""
    advantages, returns = np.empty_like(rewards), np.empty_like(rewards)
    trace = np.zeros(rewards.shape[1], rewards.dtype)
    gamma, decay, zero = np.float32(GAMMA), np.float32(GAMMA * LAMBDA), np.float32(0)
    for t in range(rewards.shape[0] - 1, -1, -1):
        for n in range(rewards.shape[1]):
            bootstrap = zero if terminated[t, n] else gamma
            trace_decay = zero if terminated[t, n] | truncated[t, n] else decay
            value = values[t, n]
            total = rewards[t, n] + bootstrap * next_values[t, n] - value + trace_decay * trace[n]
            trace[n] = advantages[t, n] = total
            returns[t, n] = total + value
    return advantages, returns


def find_peers() -> dict[str, Callable[[list[torch.Tensor]], harness.Work]]:
    """Maps each peer to a function that binds its GAE to a rollout, in its preferred layout."""

    def bind_numpy(rollout: list[torch.Tensor]) -> harness.Work:
        arrays = [tensor.float().numpy() for tensor in rollout[:4]]
        return lambda: numpy_loop(*arrays)

    peers = {NUMPY: bind_numpy}
    if torchrl := harness.peer("torchrl.objectives.value.functional"):

        def bind_torchrl(rollout: list[torch.Tensor]) -> harness.Work:
            rewards, values, next_values, done = (x.T.contiguous()[..., None] for x in rollout[:4])
            estimate = torchrl.vec_generalized_advantage_estimate
            return lambda: [
                x[..., 0].T for x in estimate(GAMMA, LAMBDA, values, next_values, rewards, done)
            ]

        peers[TORCHRL] = bind_torchrl
    if numba := harness.peer("numba"):

        def binder(loop: Callable[..., Pair]) -> Callable[[list[torch.Tensor]], harness.Work]:
            return lambda rollout: partial(loop, *(tensor.numpy() for tensor in rollout))

        peers[NUMBA] = binder(numba.njit(scalar_loop))
        peers[NUMBA_TUNED] = binder(numba.njit(tuned_scalar_loop, fastmath=True))
    return peers


def check_results(rollout: list[torch.Tensor], contenders: dict[str, harness.Work]) -> None:
    expected = numpy_loop(*(tensor.double().numpy() for tensor in rollout[:4]))
    for name, work in contenders.items():
        for actual, wanted in zip(work(), expected, strict=True):
            harness.check(name, actual, wanted, 1e-4)


def bytes_allocated(work: harness.Work) -> int:
    """Torch's allocations plus the peak of Python's and NumPy's. The kernel uses only its stack."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def race_a_copy() -> None:
    rollout = make_rollout(*WIDE)
    out = ops.gae(*rollout, GAMMA, LAMBDA)
    ours = partial(ops.gae, *rollout, GAMMA, LAMBDA, out=out)
    check_results(rollout, {"fastrl": ours})
    # A copy reads and writes each byte, so one of half the size moves as many as GAE does.
    moved = sum(tensor.nbytes for tensor in (*rollout, *out))
    source, target = (np.ones(moved // 2, np.uint8) for _ in range(2))
    seconds = harness.race({"fastrl": ours, "copy": partial(np.copyto, target, source)})
    ratio = seconds["fastrl"] / seconds["copy"]
    print(f"\nGAE {WIDE[0]}x{WIDE[1]}, moving {moved / 1e6:.0f} MB, into memory that is allocated")
    print(f"  fastrl {seconds['fastrl'] * 1e3:.2f} ms, copy {seconds['copy'] * 1e3:.2f} ms")
    print(f"  {ratio:.2f}x the copy's time{harness.verdict(ratio, 1.3, at_most=True)}")
    extra = bytes_allocated(partial(ops.gae, *rollout)) - sum(tensor.nbytes for tensor in out)
    print(f"  without out=, {extra:,} bytes are allocated beyond the outputs")


def torch_loop(
    rewards: torch.Tensor, values: torch.Tensor, next_values: torch.Tensor, dones: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """GAE as most torch trainers write it, with all but the recurrence moved out of the loop."""
    alive = 1.0 - dones
    errors, decays = rewards + GAMMA * next_values * alive - values, GAMMA * LAMBDA * alive
    advantages, trace = torch.empty_like(rewards), 0.0
    for t in reversed(range(len(rewards))):
        advantages[t] = trace = errors[t] + decays[t] * trace
    return advantages, advantages + values


def race_on_the_gpu() -> None:
    harness.start("Generalised advantage estimation, float32", "cuda")
    for shape, bars in GPU_BARS.items():
        rollout = make_rollout(*shape)
        there = [tensor.cuda() for tensor in rollout]
        contenders = {
            "fastrl": partial(ops.gae, *there, GAMMA, LAMBDA),
            TORCH: partial(torch_loop, *there[:3], there[3].float()),
        }
        check_results(rollout, contenders)
        harness.report(f"GAE {shape[0]}x{shape[1]}", harness.race(contenders, 7), bars)

    rollout = make_rollout(*GPU_WIDE)
    there = [tensor.cuda() for tensor in rollout]
    out = ops.gae(*there, GAMMA, LAMBDA)
    ours = partial(ops.gae, *there, GAMMA, LAMBDA, out=out)
    check_results([x[:, ::61] for x in rollout], {"fastrl": lambda: [x[:, ::61] for x in ours()]})
    moved = sum(tensor.nbytes for tensor in (*there, *out))
    source, target = (torch.ones(moved // 2, dtype=torch.uint8, device="cuda") for _ in range(2))
    seconds = harness.race({"fastrl": ours, "copy": partial(target.copy_, source)})
    share = 100 * seconds["copy"] / seconds["fastrl"]
    print(f"\nGAE {GPU_WIDE[0]}x{GPU_WIDE[1]}: {moved / seconds['fastrl'] / 1e9:,.0f} GB/s")
    print(f"  {share:.0f}% of a copy's{harness.verdict(share, GPU_SHARE_OF_A_COPY, unit='%')}")


def race_on_the_cpu() -> None:
    harness.start("Generalised advantage estimation, float32, one thread")
    peers = find_peers()
    for shape, bars in BARS.items():
        rollout = make_rollout(*shape)
        contenders = {"fastrl": partial(ops.gae, *rollout, GAMMA, LAMBDA)}
        contenders |= {name: bind(rollout) for name, bind in peers.items()}
        check_results(rollout, contenders)
        harness.report(f"GAE {shape[0]}x{shape[1]}", harness.race(contenders), bars)
    race_a_copy()


if __name__ == "__main__":
    race_on_the_gpu() if harness.asked_device(__doc__) == "cuda" else race_on_the_cpu()
