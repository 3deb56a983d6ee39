"""One call of an off-policy model's `learn`, which logs by episodes and may add action noise."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl._collect.base import Episode
from fastrl._envs.spaces import Array
from fastrl._training.callbacks import Report
from fastrl._utils.errors import FastRLError
from fastrl.sb3._learning import Learning


class OffPolicyLearning(Learning):
    _steps_in_rollout = _episodes_in_rollout = 0
    _copied_noise: tuple[Any, list[Any]] = (None, [])

    def _lazy_locals(self) -> dict[str, Any]:
        model = self._model
        return {
            "buffer_actions": lambda: self._sampled("actions").cpu().numpy().copy(),
            "replay_buffer": lambda: model.replay_buffer,
            **{
                name: lambda name=name: getattr(model, name, None)
                for name in ("action_noise", "learning_starts", "train_freq")
            },
        }

    def _noises(self) -> list[Any]:
        """The objects to call for noise: one for all environments, or one for each."""
        noise = self._model._noise_to_call
        if noise is None or self._n_envs == 1 or hasattr(noise, "n_envs"):
            return [] if noise is None else [noise]
        if self._copied_noise[0] is not noise:
            self._copied_noise = noise, [copy.deepcopy(noise) for _ in range(self._n_envs)]
        return self._copied_noise[1]

    def before_step(self, actions: Any) -> Any:
        if self._steps_in_rollout == 0:
            self._callbacks.on_rollout_start()
        if noises := self._noises():
            stored = self._sampled("actions").numpy()  # The replay buffer takes them from here.
            noise = np.reshape([call() for call in noises], (self._n_envs, -1))
            if noise.shape[1] not in (1, stored.shape[1]):
                raise FastRLError(
                    f"action_noise gives {noise.shape[1]} numbers for an action of"
                    f" {stored.shape[1]}"
                )
            np.clip(stored + noise, -1, 1, out=stored, casting="same_kind")
            actions = self._internals.policy.actions.decode(stored)
        return super().before_step(actions)

    def _step_locals(self) -> dict[str, Any]:
        return {
            "actions": self._actions,
            "num_collected_steps": self._steps_in_rollout + 1,
            "num_collected_episodes": self._episodes_in_rollout,
        }

    def _end_step(self, ended: list[int], rewards: Array, dones: Array) -> None:
        self._steps_in_rollout += 1
        self._episodes_in_rollout += len(ended)
        for index in ended:
            self._reset_noise(index)
            self._count_episode()
        episodes = self._settings.train_episodes
        if self._episodes_in_rollout >= episodes if episodes else self._row == 0:
            self._steps_in_rollout = self._episodes_in_rollout = 0
            self._callbacks.on_rollout_end()

    def _reset_noise(self, index: int) -> None:
        noises = self._noises()
        if noises and hasattr(noises[0], "n_envs"):
            noises[0].reset(indices=[index])
        elif noises and hasattr(noises[index], "reset"):
            noises[index].reset()

    def _count_episode(self) -> None:
        self._attributes["_episode_num"] += 1
        if self._is_due(self._model._episode_num):
            self._record_metrics()
            self._model.dump_logs()

    def _add_episodes(self, episodes: Sequence[Episode], timesteps: int) -> None:
        """There is one environment, so the episodes' lengths say when each one ended."""
        in_progress = int(self._collector.running["lengths"][0])
        end = timesteps - in_progress - sum(episode.length for episode in episodes)
        for episode in episodes:
            end += episode.length
            self._attributes["num_timesteps"] = end
            super()._add_episodes([episode], end)
            self._count_episode()

    def _after_update(self, report: Report) -> None:
        if self._has_callbacks:  # They may have changed the noise's sigma in place.
            self._model._follow_action_noise()
