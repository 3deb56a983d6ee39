"""`VecNormalize` under an off-policy algorithm.

Stable-Baselines3 stores raw steps, and normalises a minibatch with the statistics of the moment at
which it is drawn. An agent's own normalisers do the same. So the agent gets the raw steps, and its
normalisers follow the statistics of the `VecNormalize`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fastrl._envs.spaces import Array
from fastrl._models.normalizers import RunningMoments
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl.ops._moments import VARIANCE_EPSILON
from fastrl.sb3._envs import find_vec_normalize

# The agent goes on adding its steps to its normalisers. Beside this many, they change nothing.
_IMMOVABLE_COUNT = 1e30
NOT_NORMALIZED: dict[str, Any] = {
    "normalize_obs": False,
    "norm_obs_keys": None,
    "normalize_reward": False,
    "reward_clip": None,
}


def normalizer_settings(vec_env: Any) -> dict[str, Any]:
    """The settings with which an agent does what any `VecNormalize` in `vec_env` does."""
    wrapper, settings = find_vec_normalize(vec_env), dict(NOT_NORMALIZED)
    if wrapper is None:
        return settings
    if wrapper.epsilon != VARIANCE_EPSILON:
        raise FastRLError(
            f"an off-policy algorithm takes a VecNormalize only with the epsilon {VARIANCE_EPSILON}"
        )
    if wrapper.norm_reward:
        settings |= {"normalize_reward": True, "reward_clip": _limit(wrapper.clip_reward)}
    if wrapper.norm_obs:
        keys = wrapper.norm_obs_keys
        inner, outer = wrapper.observation_space, vec_env.observation_space
        pairs = [(inner, outer)] if keys is None else [(inner[key], outer[key]) for key in keys]
        if any(first != second for first, second in pairs):
            raise FastRLError(
                "an off-policy algorithm stores the observations from before VecNormalize, so no"
                " wrapper around it may change them: make VecNormalize the outermost wrapper"
            )
        settings |= {"normalize_obs": True, "norm_obs_keys": keys}
        settings["clip_obs"] = _limit(wrapper.clip_obs)
    return settings


def _limit(value: float) -> float:
    """Scripts turn clipping off with infinity, and settings are finite."""
    return min(value, 1e38)


def _normalized_parts(policy: Policy, keys: Any) -> Iterator[tuple[Any, slice, tuple[int, ...]]]:
    """Yields each normalised part's key, or None, with its columns of the moments and its shape."""
    codec = policy.layout.codec.observations
    for leaf in codec.leaves:
        key = leaf.path[0] if leaf.path else None
        if leaf not in codec.images and (keys is None or key in keys):
            first = leaf.columns.start - codec.pixels
            yield key, slice(first, first + leaf.size), leaf.shape


def _copy(source: Any, target: RunningMoments, columns: slice, count: float | None) -> None:
    target.count.fill_(count or source.count)
    target.mean[columns] = torch.from_numpy(np.ravel(source.mean))
    target.variance[columns] = torch.from_numpy(np.ravel(source.var))


class RawSteps:
    """Gives the latest step as it was before the `wrapper` normalised it."""

    def __init__(self, wrapper: Any, policy: Policy) -> None:
        self._wrapper, self._policy = wrapper, policy
        self._keys = wrapper.norm_obs_keys

    def copy_statistics(self, count: float | None = None) -> None:
        """`count` takes the place of the number of samples that the statistics are of."""
        wrapper, preprocessor = self._wrapper, self._policy.preprocessor
        for scaler in preprocessor.obs_groups.scalers.values():
            for key, columns, _ in _normalized_parts(self._policy, self._keys):
                moments = wrapper.obs_rms if key is None else wrapper.obs_rms[key]
                _copy(moments, scaler, columns, count)
        if preprocessor.reward_scaler is not None:
            _copy(wrapper.ret_rms, preprocessor.reward_scaler, slice(None), count)
            preprocessor.reward_scaler.mean.zero_()  # The agent's divisor would also depend on it.
        preprocessor.refresh()

    def rewards(self) -> Any:
        return self._wrapper.old_reward

    def observations(self, normalized: Any) -> Any:
        self.copy_statistics(_IMMOVABLE_COUNT)
        if not self._wrapper.norm_obs:
            return normalized
        raw = self._wrapper.old_obs
        return raw if self._keys is None else {**normalized, **{k: raw[k] for k in self._keys}}

    def final(self, normalized: Any) -> Any:
        return self._wrapper.unnormalize_obs(normalized)


def denormalized(observation: Any, policy: Policy, keys: Any) -> Any:
    """Returns the observation that the agent's own normaliser turns into the given one."""
    (scaler,) = policy.preprocessor.obs_groups.scalers.values()
    mean, variance = scaler.mean.cpu().numpy(), scaler.variance.cpu().numpy()
    parts = dict(observation) if isinstance(observation, Mapping) else {None: observation}
    for key, columns, shape in _normalized_parts(policy, keys):
        # Whatever does not fit is left as it is, for the agent to refuse.
        if isinstance(part := parts.get(key), np.ndarray | list) and _ends_in(part, shape):
            std: Array = np.sqrt(variance[columns] + VARIANCE_EPSILON)
            parts[key] = part * std.reshape(shape) + mean[columns].reshape(shape)
    return parts.get(None, parts)


def _ends_in(array: Any, shape: tuple[int, ...]) -> bool:
    return shape in (np.shape(array), np.shape(array)[1:])
