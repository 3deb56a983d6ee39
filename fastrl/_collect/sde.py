"""gSDE's exploration noise, which changes smoothly because it is linear in the actor's features x:

    noise_j = sum_i x_i * std_ij * matrix_ij

Each environment has a matrix of standard normals. It is drawn anew with each rollout, and within
that every `sde_sample_freq` steps. Where training collects whole episodes, an episode takes the
place of the rollout. A matrix is a function of the step at which it is drawn, so a checkpoint need
not store it.
"""

import torch
from torch import Tensor

from fastrl._buffers.rollout import allocate
from fastrl._models.distributions import Tensors
from fastrl._models.modules.sde import SDE_FEATURES, SdeLogStd
from fastrl._models.policy import Policy
from fastrl._utils.extension import core
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._sample import standard_normals


class SdeNoise:
    def __init__(self, policy: Policy, seed: int, episode_steps: Tensor) -> None:
        """`episode_steps` has the length so far of each environment's episode."""
        head, spec = policy.actor.module.log_std_head, policy.sde
        assert isinstance(head, SdeLogStd) and spec is not None
        self._head, self._key = head, stream_key(seed, RngStream.SDE_MATRICES)
        self._sample_freq = spec.sample_freq
        self._episode_steps = episode_steps if spec.follows_episodes else None
        envs, (features, actions) = len(episode_steps), head.log_std.shape
        require_memory(4 * envs * features * actions, f"gSDE's matrices for {envs:,} environments")
        self._std = allocate((features, actions), device=episode_steps.device)
        self.outputs = {SDE_FEATURES: allocate((envs, features), device=episode_steps.device)}
        """The actor must write these at each step."""
        self._drawn_for: tuple[int, int] | None = None

    def read_weights(self) -> None:
        """Comes before each rollout, since training changes the standard deviations."""
        self._std.copy_(self._head.weight_std())

    def attach_to(self, sampler: core.Sampler) -> None:
        """Makes the CPU's sampler use this noise, as csrc/ops/distributions/sde_noise.h says."""
        features = self.outputs[SDE_FEATURES]
        sampler.use_sde(features, self._std, self._key, self._sample_freq, self._episode_steps)

    def normals(self, outputs: Tensors, first_env: int, step: int, noise_step: int) -> Tensor:
        """On a GPU, returns the noise over the policy's standard deviation, as [envs, actions].

        `step` counts from the start of the rollout.
        """
        features = self.outputs[SDE_FEATURES]
        age = step if self._episode_steps is None else self._episode_steps[:, None]
        if self._sample_freq > 0:
            age = age % self._sample_freq
        drawn_at = noise_step - age
        if isinstance(drawn_at, Tensor):  # Each environment has its own step.
            self._draw(first_env, drawn_at)
        elif self._drawn_for != (first_env, drawn_at):
            self._draw(first_env, drawn_at)
            self._drawn_for = (first_env, drawn_at)
        weights = self._std * self._matrices.unflatten(1, self._std.shape)
        return torch.einsum("ef,efa->ea", features, weights) * (-outputs["log_std"]).exp()

    def _draw(self, first_env: int, noise_step: int | Tensor) -> None:
        envs, noise = len(self.outputs[SDE_FEATURES]), (self._key, first_env, noise_step)
        self._matrices = standard_normals(noise, envs, self._std.numel(), self._std.device)
