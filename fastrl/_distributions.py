"""Action distributions: which network outputs they read, their samples and their geometry."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._errors import RunError
from fastrl._storage import Fields, allocate
from fastrl.ops._torch_loss import categorical_terms, gaussian_terms

Tensors = Mapping[str, Tensor]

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
        outputs: Tensors,
        actions: Tensor,
        log_probs: Tensor,
        key: int,
        threads: int,
    ) -> core.Sampler:
        """Its sample(step, noise_step) draws from what `outputs` then hold, into time-major fields.

        Row i's noise depends on (key, noise_step, i) alone. It returns whether all were finite.
        """
        policy, log_std = outputs["policy"], outputs.get("log_std")
        return core.Sampler(policy, log_std, actions, log_probs, key, threads, None)

    def sample(self, outputs: Tensors, key: int, noise_step: int) -> Tensor:
        rows = len(outputs["policy"])
        actions, log_probs = (allocate((1, rows, *shape), t) for shape, t in self.fields.values())
        if not self.sampler(outputs, actions, log_probs, key, 1).sample(0, noise_step):
            raise RunError(POLICY_NOT_FINITE)
        return actions[0]

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        if self.gaussian:
            return gaussian_terms(outputs["policy"], outputs["log_std"], actions)[0]
        return categorical_terms(outputs["policy"], actions, None)[0]

    def divergence(self, anchor: Tensors, outputs: Tensors) -> Tensor:
        """KL(anchor || outputs) of each row."""
        if self.gaussian:
            narrowing = anchor["log_std"] - outputs["log_std"]
            z = (outputs["policy"] - anchor["policy"]) * (-outputs["log_std"]).exp()
            return (0.5 * ((2 * narrowing).expm1() + z * z) - narrowing).sum(1)
        theirs, ours = (side["policy"].log_softmax(1) for side in (anchor, outputs))
        return (theirs.exp() * (theirs - ours).masked_fill(theirs.isneginf(), 0)).sum(1)

    def metric(self, outputs: Tensors, changes: Tensors) -> dict[str, Tensor]:
        """The divergence's Hessian at `outputs`, times a change of them, for each row."""
        if self.gaussian:
            precision = (-2 * outputs["log_std"]).exp()
            return {"policy": precision * changes["policy"], "log_std": 2 * changes["log_std"]}
        probabilities, change = outputs["policy"].softmax(1), changes["policy"]
        return {"policy": probabilities * (change - (probabilities * change).sum(1, keepdim=True))}

    def mode(self, outputs: Tensors) -> Tensor:
        policy = outputs["policy"]
        if policy.isnan().any():
            raise RunError(POLICY_NOT_FINITE)
        return policy if self.gaussian else policy.argmax(1)
