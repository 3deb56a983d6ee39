"""Action distributions: which network outputs they read, and how actions are drawn from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._errors import RunError
from fastrl._storage import Fields, allocate

POLICY_NOT_FINITE = (
    "the policy's outputs hold NaN or an infinity: its weights or inputs are too large"
)


@dataclass(frozen=True)
class Distribution:
    """A categorical over `size` classes, or a diagonal Gaussian in `size` dimensions."""

    size: int
    gaussian: bool

    @property
    def heads(self) -> tuple[str, ...]:
        return ("policy", "log_std") if self.gaussian else ("policy",)

    @property
    def fields(self) -> Fields:
        """What a sample adds to a rollout."""
        actions = ((self.size,), torch.float32) if self.gaussian else ((), torch.int64)
        return {"actions": actions, "log_probs": ((), torch.float32)}

    def sampler(
        self,
        outputs: Mapping[str, Tensor],
        actions: Tensor,
        log_probs: Tensor,
        key: int,
        threads: int,
    ) -> core.Sampler:
        """Its sample(step, noise_step) draws from what `outputs` then hold, into time-major fields.

        Row i's noise depends on (key, noise_step, i) alone. It returns whether all were finite.
        """
        policy, log_std = outputs["policy"], outputs.get("log_std")
        return core.Sampler(policy, log_std, actions, log_probs, key, threads)

    def sample(self, outputs: Mapping[str, Tensor], key: int, noise_step: int) -> Tensor:
        rows = len(outputs["policy"])
        actions, log_probs = (allocate((1, rows, *shape), t) for shape, t in self.fields.values())
        if not self.sampler(outputs, actions, log_probs, key, 1).sample(0, noise_step):
            raise RunError(POLICY_NOT_FINITE)
        return actions[0]

    def mode(self, outputs: Mapping[str, Tensor]) -> Tensor:
        policy = outputs["policy"]
        if policy.isnan().any():
            raise RunError(POLICY_NOT_FINITE)
        return policy if self.gaussian else policy.argmax(1)
