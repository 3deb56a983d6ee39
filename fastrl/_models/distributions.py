"""Action distributions: the network outputs that they read, their samples, and their KL."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fastrl._buffers.rollout import Fields, allocate
from fastrl._envs.spaces import ActionCodec
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core
from fastrl.ops._ppo_reference import policy_terms

Tensors = Mapping[str, Tensor]

POLICY_NOT_FINITE = (
    "the policy's outputs hold NaN or an infinity: its weights or inputs are too large"
)


def masked(policy: Tensor, masks: Tensor) -> Tensor:
    """Sets the logits to minus infinity where their mask is zero. Gaussian means follow them."""
    if (means := policy.shape[1] - masks.shape[1]) > 0:
        masks = nn.functional.pad(masks, (0, means), value=1)
    return policy.masked_fill(masks == 0, -math.inf)


@dataclass(frozen=True)
class Distribution:
    """A categorical distribution over `size` classes, or a diagonal Gaussian in `size` dimensions.

    With `segments`, an action has several independent parts: a categorical for each of those class
    counts, and then, if `gaussian` is set, a Gaussian on the remaining outputs.
    """

    size: int
    gaussian: bool
    segments: tuple[int, ...] = ()

    @classmethod
    def of(cls, actions: ActionCodec) -> "Distribution":
        segments = () if isinstance(actions.space, spaces.Discrete) else actions.segments
        return cls(actions.size, actions.dims > 0, segments)

    @property
    def dims(self) -> int:
        """The number of continuous dimensions."""
        return self.size - sum(self.segments) if self.gaussian else 0

    @property
    def heads(self) -> tuple[str, ...]:
        return ("policy", "log_std") if self.gaussian else ("policy",)

    @property
    def head_sizes(self) -> dict[str, int]:
        return dict(zip(self.heads, (self.size, self.dims), strict=False))

    @property
    def fields(self) -> Fields:
        """The buffer fields that a sampled action fills."""
        entries = len(self.segments) + self.dims
        actions = ((entries,), torch.float32) if entries else ((), torch.int64)
        return {"actions": actions, "log_probs": ((), torch.float32)}

    def parts(self, outputs: Tensors) -> Iterator[dict[str, Tensor]]:
        """Yields the outputs of each categorical, and then the Gaussian's, with a `log_std`."""
        if not self.segments:
            yield {head: outputs[head] for head in self.heads if head in outputs}
            return
        *logits, means = outputs["policy"].split([*self.segments, self.dims], 1)
        yield from ({"policy": part} for part in logits)
        if self.gaussian:
            yield {"policy": means, "log_std": outputs["log_std"]}

    def sampler(
        self,
        outputs: Tensors,
        actions: Tensor,
        log_probs: Tensor,
        key: int,
        threads: int,
        exploring: Sequence[Tensor] | None = None,
    ) -> core.Sampler:
        """Returns a compiled sampler that reads `outputs` and writes time-major tensors.

        Its `sample(step, noise_step)` returns whether all outputs were finite. The noise of
        environment i depends only on (key, noise_step, i). `exploring` is what `Exploration.bind`
        returns.
        """
        policy, log_std = outputs["policy"], outputs.get("log_std")
        return core.Sampler(
            policy, log_std, actions, log_probs, key, threads, exploring, self.segments
        )

    def sample(self, outputs: Tensors, key: int, noise_step: int) -> Tensor:
        rows = len(outputs["policy"])
        actions, log_probs = (allocate((1, rows, *shape), t) for shape, t in self.fields.values())
        if not self.sampler(outputs, actions, log_probs, key, 1).sample(0, noise_step):
            raise RunError(POLICY_NOT_FINITE)
        return actions[0]

    def log_prob(self, outputs: Tensors, actions: Tensor) -> Tensor:
        return policy_terms(outputs["policy"], outputs.get("log_std"), actions, self.segments)[0]

    def kl_divergence(self, reference: Tensors, outputs: Tensors) -> Tensor:
        """KL(reference || outputs) for each sample."""
        first, *rest = map(_divergence, self.parts(reference), self.parts(outputs))
        return sum(rest, first)

    def fisher_product(self, outputs: Tensors, changes: Tensors) -> dict[str, Tensor]:
        """Multiplies a change of the outputs by the KL's Hessian at `outputs`, for each sample."""
        found = list(map(_fisher_product, self.parts(outputs), self.parts(changes)))
        return found[-1] | {"policy": torch.cat([part["policy"] for part in found], 1)}

    def mode_of(self, policy: Tensor) -> Tensor:
        """The most likely actions. Unlike `mode` it checks nothing, so it can be exported."""
        if not self.segments:
            return policy if self.gaussian else policy.argmax(1)
        *logits, means = policy.split([*self.segments, self.dims], 1)
        classes = torch.stack([part.argmax(1) for part in logits], 1).float()
        return torch.cat([classes, means], 1) if self.gaussian else classes

    def mode(self, outputs: Tensors) -> Tensor:
        if outputs["policy"].isnan().any():
            raise RunError(POLICY_NOT_FINITE)
        return self.mode_of(outputs["policy"])

    def as_inputs(self, actions: Tensor) -> Tensor:
        """Encodes actions as [samples, size] for a critic, with classes one-hot."""
        counts = self.segments or (() if self.gaussian else (self.size,))
        entries = actions.reshape(len(actions), -1 if len(actions) else len(counts) + self.dims)
        hot = (
            entries[:, i, None] == torch.arange(n, device=actions.device)
            for i, n in enumerate(counts)
        )
        return torch.cat([*(part.float() for part in hot), entries[:, len(counts) :].float()], 1)


@dataclass(frozen=True)
class TanhGaussian(Distribution):
    """a = tanh(x). If it is `stochastic`, x is Gaussian, and otherwise x is the policy's output."""

    stochastic: bool = False

    @property
    def heads(self) -> tuple[str, ...]:
        return ("policy", "log_std") if self.stochastic else ("policy",)

    def sample(self, outputs: Tensors, key: int, noise_step: int) -> Tensor:
        mean, log_std = outputs["policy"], outputs.get("log_std")
        actions, log_probs = torch.empty_like(mean), allocate(mean.shape[:1])
        if len(actions):
            sampler = core.TanhGaussianActions(mean, log_std, actions, log_probs, key)
            if not sampler.draw(noise_step, 0, 0):
                raise RunError(POLICY_NOT_FINITE)
        return actions

    def mode_of(self, policy: Tensor) -> Tensor:
        return policy.tanh()


def _divergence(reference: Tensors, outputs: Tensors) -> Tensor:
    if "log_std" in reference:
        narrowing = reference["log_std"] - outputs["log_std"]
        z = (outputs["policy"] - reference["policy"]) * (-outputs["log_std"]).exp()
        return (0.5 * ((2 * narrowing).expm1() + z * z) - narrowing).sum(1)
    theirs, ours = (side["policy"].log_softmax(1) for side in (reference, outputs))
    return (theirs.exp() * (theirs - ours).masked_fill(theirs.isneginf(), 0)).sum(1)


def _fisher_product(outputs: Tensors, changes: Tensors) -> dict[str, Tensor]:
    if "log_std" in outputs:
        precision = (-2 * outputs["log_std"]).exp()
        return {"policy": precision * changes["policy"], "log_std": 2 * changes["log_std"]}
    probabilities, change = outputs["policy"].softmax(1), changes["policy"]
    return {"policy": probabilities * (change - (probabilities * change).sum(1, keepdim=True))}
