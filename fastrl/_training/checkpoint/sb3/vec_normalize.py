"""Reads the file that `VecNormalize.save` writes, as fastrl's normalisers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._envs.spaces import Array, Space
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import leaves
from fastrl._training.checkpoint.sb3.inputs import columns_of
from fastrl._training.checkpoint.sb3.pickles import fields_in, name_of, to_array, to_plain, unpickle
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import format_bytes
from fastrl.ops._moments import VARIANCE_EPSILON

# Besides its statistics, the file holds one observation of each environment.
_LARGEST_FILE = 256 << 20


@dataclass(frozen=True)
class _Moments:
    count: float
    mean: Array
    variance: Array

    @classmethod
    def of(cls, running: Any, epsilon: float) -> "_Moments":
        fields = fields_in(running)
        count, mean, variance = (
            to_array(fields[n]).astype(float) for n in ("count", "mean", "var")
        )
        is_finite = all(np.isfinite(x).all() for x in (count, mean, variance + epsilon))
        if not is_finite or mean.shape != variance.shape or (variance < 0).any() or epsilon < 0:
            raise FastRLError("its statistics are damaged, or hold NaN")
        # fastrl adds an epsilon of its own, and the sum must come out the same.
        return cls(count.item(), mean, variance + (epsilon - VARIANCE_EPSILON))

    def tensors(self, name: str) -> dict[str, Tensor]:
        values = {"count": self.count, "mean": self.mean.ravel(), "variance": self.variance.ravel()}
        return {f"{name}.{key}": torch.tensor(x, dtype=torch.float64) for key, x in values.items()}


@dataclass(frozen=True)
class VecNormalizeFile:
    settings: dict[str, Any]
    gamma: float
    observations: dict[tuple[str, ...], _Moments]
    """The statistics of each leaf of the observation that is normalised."""
    returns: _Moments

    def tensors_for(self, agent: AgentInternals, seen: Space) -> dict[str, Tensor]:
        """The normalisers under their stored names. `seen` is the model's observation space."""
        tensors = self._of_observations(agent.policy.layout, seen) if self.observations else {}
        if agent.settings.normalize_reward:
            tensors |= self.returns.tensors("reward_normalizer")
            if self.gamma != agent.settings.gamma:
                log.info("rewards are now normalised with the agent's gamma, not %s", self.gamma)
        return tensors

    def _of_observations(self, layout: InputLayout, seen: Space) -> dict[str, Tensor]:
        size, theirs = width(layout.features), dict(leaves(seen))
        codec, mean, variance = layout.codec.observations, np.zeros(size), np.ones(size)
        ours = {leaf.path: leaf for leaf in codec.leaves if leaf not in codec.images}
        for path, moments in self.observations.items():
            shape = moments.mean.shape
            if path not in ours or (columns := _places(layout, ours[path], shape)) is None:
                where = f" for the key {path[0]}" if path else ""
                raise FastRLError(
                    f"vec_normalize has statistics of shape {shape}{where}, which do not fit the"
                    f" observation space {theirs.get(path, seen)}"
                )
            mean[columns], variance[columns] = moments.mean, moments.variance
        count = max(moments.count for moments in self.observations.values())
        return _Moments(count, mean, variance).tensors("obs_normalizer")


def _places(layout: InputLayout, leaf: Leaf, shape: tuple[int, ...]) -> Array | None:
    """The columns that statistics of that shape apply to, as `[repeats, *shape]`."""
    columns = columns_of(layout, leaf, shape)
    if columns.shape == shape or columns.size == 1 == np.prod(shape):
        return columns.reshape(1, *shape)
    # With a `VecFrameStack` around the `VecNormalize`, each frame has the same statistics.
    if shape and columns.shape[:-1] == shape[:-1] and columns.shape[-1] % shape[-1] == 0:
        return np.stack(np.split(columns, columns.shape[-1] // shape[-1], -1))
    return None


def read_vec_normalize(path: Path) -> VecNormalizeFile:
    try:
        if not path.is_file():
            raise FastRLError("it is not a file" if path.exists() else "it does not exist")
        if (size := path.stat().st_size) > _LARGEST_FILE:
            raise FastRLError(f"it is too large, at {format_bytes(size)}")
        return _parsed(unpickle(path.read_bytes()))
    except (OSError, FastRLError) as error:
        raise FastRLError(f"cannot read vec_normalize {path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FastRLError(f"vec_normalize {path} is damaged: {error!r}") from None


def _parsed(wrapper: Any) -> VecNormalizeFile:
    if "ret_rms" not in fields_in(wrapper):
        raise FastRLError(f"it holds {name_of(wrapper)}, and not what VecNormalize.save writes")
    fields = to_plain(fields_in(wrapper))
    epsilon = float(fields["epsilon"])
    observations: dict[tuple[str, ...], _Moments] = {}
    settings = {"normalize_obs": fields["norm_obs"], "normalize_reward": fields["norm_reward"]}
    if fields["norm_reward"]:
        is_clipped = fields["clip_reward"] != np.inf
        settings["reward_clip"] = fields["clip_reward"] if is_clipped else None
    if fields["norm_obs"]:
        settings["clip_obs"] = min(fields["clip_obs"], float(np.finfo(np.float32).max))
        if isinstance(running := fields["obs_rms"], dict):
            keys = settings["norm_obs_keys"] = fields.get("norm_obs_keys") or list(running)
            observations = {(key,): _Moments.of(running[key], epsilon) for key in keys}
        else:
            observations = {(): _Moments.of(running, epsilon)}
    returns = _Moments.of(fields["ret_rms"], epsilon)
    return VecNormalizeFile(settings, float(fields["gamma"]), observations, returns)
