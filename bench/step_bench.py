"""A whole minibatch step: gather, forward, loss, backward, clip and Adam.

Against eager torch, against this core's sgemm rate, and on two threads against one.
"""

import copy
import itertools
from collections.abc import Iterator

import gymnasium
import harness
import numpy as np
import torch
import torch_ppo

from fastrl import RolloutBuffer
from fastrl._algos.common.advantages import TARGET_FIELDS
from fastrl._collect.base import collected_fields
from fastrl._config.ppo import PPOSettings
from fastrl._models.backend import choose_backend
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.optim import Adam, StepRule
from fastrl._models.policy import StateValuePolicy
from fastrl._models.preprocessing import workload_of

OBSERVATIONS, ACTIONS, ROLLOUT_ROWS = 8, 4, 16384
LEARNING_RATE, MAX_GRAD_NORM = 3e-4, 0.5


def ranges(rows: int) -> Iterator[tuple[int, int]]:
    return itertools.cycle([(start, start + rows) for start in range(0, ROLLOUT_ROWS, rows)])


class NativeStep:
    """The two calls that PPO's update makes for each minibatch."""

    def __init__(self, width: int, rows: int, threads: int = 1) -> None:
        torch.manual_seed(0)
        settings = PPOSettings(net_arch=(width, width), threads=threads)
        box = gymnasium.spaces.Box(-np.inf, np.inf, (OBSERVATIONS,))
        spaces = box, gymnasium.spaces.Discrete(ACTIONS)
        workload = workload_of(spaces, settings)
        backend = choose_backend(settings, workload)
        policy = StateValuePolicy(workload.layout, CustomModules(), settings, backend)
        self.network, self.rows = policy.actor, rows
        self.rollout = RolloutBuffer(ROLLOUT_ROWS, 1, {**collected_fields(policy), **TARGET_FIELDS})
        for name in ("observations", "advantages", "returns"):
            self.rollout[name].normal_()
        self.rollout["actions"].random_(ACTIONS)
        self.rollout["log_probs"].normal_(-np.log(ACTIONS), 0.1)
        self.order = torch.randperm(ROLLOUT_ROWS)
        objective = PpoLoss(
            distribution=policy.distribution,
            clip_range=torch_ppo.CLIP_RANGE,
            clip_range_vf=None,
            vf_coef=torch_ppo.VF_COEF,
            ent_coef=torch_ppo.ENT_COEF,
            normalize_advantage=True,
        )
        self._compute_gradients = self.network.bind_loss(objective, self.rollout, self.order)
        self._optimizer = Adam(self.network.parameters, self.network.gradients, threads)
        self._optimizer.begin(StepRule(LEARNING_RATE, MAX_GRAD_NORM))
        self._ranges = ranges(rows)
        # Two flops a weight forward and four backward, less the gradient of the observations.
        weights = sum(p.numel() for p in self.network.module.parameters() if p.ndim == 2)
        self.flops = rows * (6 * weights - 2 * 2 * OBSERVATIONS * width)

    def __call__(self) -> None:
        self._optimizer.step(self._compute_gradients(*next(self._ranges)))


class EagerStep:
    """The same step from the same weights, in plain torch with its fused Adam."""

    def __init__(self, native: NativeStep) -> None:
        def sequential(mlp: torch.nn.Module) -> torch.nn.Module:
            first, second, last = copy.deepcopy(mlp.layers)
            return torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh(), last)

        module = native.network.module
        self._actor, self._critic = sequential(module.actor), sequential(module.critic)
        self.parameters = [*self._actor.parameters(), *self._critic.parameters()]
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
        self._optimizer = torch.optim.Adam(self.parameters, LEARNING_RATE, eps=1e-5, fused=True)
        names = ("observations", "actions", "log_probs", "advantages", "returns")
        self._fields = [native.rollout[name].flatten(0, 1) for name in names]
        self._order, self._ranges = native.order, ranges(native.rows)

    def __call__(self) -> None:
        rows = self._order[slice(*next(self._ranges))]
        observations, *recorded = (field[rows] for field in self._fields)
        values = self._critic(observations)[:, 0]
        loss, _ = torch_ppo.categorical(self._actor(observations), values, *recorded)
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM, foreach=True)
        self._optimizer.step()


def checked_pair(width: int, rows: int) -> tuple[NativeStep, EagerStep]:
    native = NativeStep(width, rows)
    eager, before = EagerStep(native), native.network.parameters.clone()
    for _ in range(3):
        native()
        eager()
    expected = torch.nn.utils.parameters_to_vector(eager.parameters)
    harness.check("the native step", native.network.parameters - before, expected - before, 5e-3)
    return native, eager


def against_sgemm(width: int, sgemms: dict[str, harness.Work]) -> None:
    native, eager = checked_pair(width, 512)
    seconds = harness.race({"fastrl": native, "eager torch": eager, **sgemms}, rounds=25)
    rates = {name: harness.SGEMM_FLOPS / seconds.pop(name) / 1e9 for name in sgemms}
    harness.report(f"512 rows, width {width}", seconds, {})
    ours = native.flops / seconds["fastrl"] / 1e9
    share = 100 * ours / max(rates.values())
    print("  sgemm: " + ", ".join(f"{name} {rate:.1f} GFLOP/s" for name, rate in rates.items()))
    print(f"  fastrl: {ours:.1f} GFLOP/s, {share:.0f}%{harness.verdict(share, 60, unit='%')}")


def on_two_threads() -> None:
    two, one = NativeStep(64, 4096, threads=2), NativeStep(64, 4096)
    for _ in range(20):
        two()
        one()
    if not torch.equal(two.network.parameters, one.network.parameters):
        raise SystemExit("two threads and one gave different weights")
    seconds = harness.race({"two threads": two, "one thread": one}, rounds=25)
    harness.report("4,096 rows, width 64, the same bits", seconds, {"one thread": 1.6})


def main() -> None:
    harness.start(f"One PPO minibatch step, two {OBSERVATIONS}-W-W tanh networks, one thread")
    native, eager = checked_pair(64, 64)
    seconds = harness.race({"fastrl": native, "eager torch": eager})
    harness.report("64 rows, width 64", seconds, {"eager torch": 15})
    sgemms = harness.sgemm_contenders()
    for width in (64, 256):
        against_sgemm(width, sgemms)
    on_two_threads()


if __name__ == "__main__":
    main()
