"""One call of `learn`: the agent trains, and this does what Stable-Baselines3 does around that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastrl._collect.base import Episode
from fastrl._config.schedules import Budget, value_at
from fastrl._envs.spaces import Array
from fastrl._training.agent import internals_of
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.runs.progress import Display
from fastrl.sb3._bridge import Bridge, Infos
from fastrl.sb3._callbacks import Locals, StepCallbacks
from fastrl.sb3._rollout import RolloutView, Step
from fastrl.sb3._tags import count_updates, train_tags

if TYPE_CHECKING:
    from fastrl.sb3._model import Model


class _Stopped(Exception):
    """A callback has ended training, in the middle of a rollout."""


class _Hooks(Hooks):
    """It keeps each report's episodes for the log, where no `Bridge` sees them end."""

    def __init__(self, agent: Any, callbacks: StepCallbacks, *, keeps_episodes: bool) -> None:
        super().__init__(agent, callbacks.others)
        self.want_episodes |= keeps_episodes
        self._has_step_callbacks = bool(callbacks)
        self.episodes: Sequence[Episode] = ()

    def __bool__(self) -> bool:
        return self._has_step_callbacks or super().__bool__()

    def after_update(self, report: Report, episodes: Sequence[Episode], *others: Any) -> Report:
        self.episodes = episodes
        return super().after_update(report, episodes, *others)


class Learning(ABC):
    """With a `Bridge`, it sees every step. Otherwise it sees only the agent's reports."""

    def __init__(self, model: Model, callbacks: StepCallbacks, log_interval: int | None) -> None:
        self._model, self._callbacks, self._log_interval = model, callbacks, log_interval
        self._has_callbacks = bool(callbacks)
        self._internals = internals = internals_of(model.agent)
        self._settings: Any = internals.settings
        factory, collector = internals.env_factory, internals.trainer.state.collector
        assert collector is not None
        self._bridge = factory if isinstance(factory, Bridge) else None
        self._collector, self._n_envs = collector, internals.settings.n_envs
        self._attributes = vars(model)
        """Writing here skips the model's `__setattr__`, which every step would otherwise run."""
        self._row, self._rows = 0, collector.buffer.n_steps
        """The row of the collector's buffer that the present step fills."""
        self._unlogged: Report | None = None

    def run(self, timesteps: int, variables: Mapping[str, Any], *, progress_bar: bool) -> None:
        """`timesteps` is a whole number of rollouts, and `variables` are the callbacks' locals."""
        model, bridge, callbacks = self._model, self._bridge, self._callbacks
        hooks = _Hooks(model.agent, callbacks, keeps_episodes=bridge is None)
        lazy = {"obs_tensor": self._obs_tensor, **self._lazy_locals()}
        variables = {**variables, "env": None if bridge is None else bridge.vec_env}
        callbacks.on_training_start(model, Locals(variables, lazy))
        if timesteps:
            try:
                if bridge is not None:
                    bridge.listener = self
                self._train(timesteps, hooks, progress_bar=progress_bar)
            finally:
                if bridge is not None:
                    bridge.listener = None
                    if bridge.raw_steps is not None:
                        bridge.raw_steps.copy_statistics()
                self._internals.trainer.counters.timesteps = model.num_timesteps
        self._record_metrics()
        callbacks.on_training_end()

    def _train(self, timesteps: int, hooks: _Hooks, *, progress_bar: bool) -> None:
        model, start = self._model, self._model.num_timesteps
        display = Display(self._internals.backend.comm, quiet=not progress_bar)
        with (
            suppress(_Stopped),
            display.progress("timesteps", start, start + timesteps) as show,
            closing(self._internals.run(Budget(timesteps), hooks)) as reports,
        ):
            self._before_rollout()
            for report in reports:
                if self._bridge is None:
                    self._add_episodes(hooks.episodes, report["timesteps"])
                    self._attributes["num_timesteps"] = report["timesteps"]
                self._after_update(report)
                self._attributes["_n_updates"] += count_updates(model._algo, report, self._settings)
                self._unlogged = report
                if progress_bar:
                    show(report)
                if self._has_callbacks:
                    self._record_metrics()
                    if model.num_timesteps < model._total_timesteps and not hooks.stopping:
                        self._before_rollout()

    def _record_metrics(self) -> None:
        """It is put off until somebody may look, since A2C's updates are so short."""
        report, self._unlogged, model = self._unlogged, None, self._model
        if report is None or not model._n_updates:
            return
        actions = self._internals.policy.actions.size
        values = train_tags(model._algo, report, self._settings, actions)
        if getattr(self._settings, "clip_range_vf", None) is not None:
            progress = 1 - model._current_progress_remaining
            values["clip_range_vf"] = value_at(self._settings.clip_range_vf, progress)
        for tag, value in values.items():
            model.logger.record(f"train/{tag}", value)
        model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")

    def _is_due(self, count: int) -> bool:
        if self._log_interval is None or count % self._log_interval:
            return False
        return self._has_callbacks or bool(getattr(self._model.logger, "output_formats", True))

    def _add_episode(self, summary: Any, success: Any) -> None:
        if summary is not None:
            self._model.ep_info_buffer.append(summary)
        if success is not None:
            self._model.ep_success_buffer.append(success)

    def _add_episodes(self, episodes: Sequence[Episode], timesteps: int) -> None:
        for episode in episodes:
            summary = {"r": episode.total_reward, "l": episode.length, "t": self._model._seconds}
            self._add_episode(episode.info.get("episode", summary), episode.info.get("is_success"))

    def _obs_tensor(self) -> Any:
        observations, device = self._model._last_obs, self._model.device
        if isinstance(observations, dict):
            return {key: torch.as_tensor(x, device=device) for key, x in observations.items()}
        return torch.as_tensor(observations, device=device)

    def _sampled(self, field: str) -> torch.Tensor:
        return self._collector.buffer[field][self._row]

    def before_step(self, actions: Any) -> Any:
        self._actions = actions
        return actions

    def after_step(self, observations: Any, rewards: Array, dones: Array, infos: Infos) -> None:
        self._attributes["num_timesteps"] += self._n_envs
        go_on = True
        if self._has_callbacks:
            step = {"new_obs": observations, "rewards": rewards, "dones": dones, "infos": infos}
            go_on = self._callbacks.on_step(step | self._step_locals())
        if not go_on:
            raise _Stopped
        ended = np.asarray(dones).nonzero()[0].tolist()
        for index in ended:
            self._add_episode(infos[index].get("episode"), infos[index].get("is_success"))
        self._row = (self._row + 1) % self._rows
        self._end_step(ended, rewards, dones)

    @abstractmethod
    def _lazy_locals(self) -> dict[str, Any]:
        """Functions that give those of a callback's locals that few callbacks read."""

    @abstractmethod
    def _step_locals(self) -> dict[str, Any]: ...

    @abstractmethod
    def _end_step(self, ended: list[int], rewards: Array, dones: Array) -> None:
        """`ended` lists the environments whose episodes have ended in this step."""

    @abstractmethod
    def _after_update(self, report: Report) -> None: ...

    def _before_rollout(self) -> None:  # noqa: B027
        """Comes before the agent collects for its next report, if there are callbacks."""


class OnPolicyLearning(Learning):
    def __init__(self, model: Model, callbacks: StepCallbacks, log_interval: int | None) -> None:
        super().__init__(model, callbacks, log_interval)
        self._iteration, self._rollout = 0, RolloutView(self._collector.buffer)
        self._episode_starts = self._collector.running["lengths"].cpu().numpy() == 0
        self._episode_starts |= not self._collector.has_episodes

    def run(self, timesteps: int, variables: Mapping[str, Any], *, progress_bar: bool) -> None:
        self._attributes["rollout_buffer"] = self._rollout
        try:
            variables = {**variables, "rollout_buffer": self._rollout}
            super().run(timesteps, variables, progress_bar=progress_bar)
        finally:
            del self._attributes["rollout_buffer"]

    def _lazy_locals(self) -> dict[str, Any]:
        lazy: dict[str, Any] = {"values": self._values}
        lazy["log_probs"] = lambda: self._sampled("log_probs").clone()
        if self._internals.policy.task_spec.masks:
            lazy["action_masks"] = lambda: self._inputs()[:, self._internals.policy.layout.mask] > 0
        return lazy

    def _inputs(self) -> Array:
        """What the policy has just acted on. The step has not yet overwritten it."""
        return self._collector.host_envs.buffers.observations

    def _values(self) -> torch.Tensor:
        values = self._internals.policy.values(torch.from_numpy(self._inputs()))
        return values[:, None].to(self._model.device)

    def _step_locals(self) -> dict[str, Any]:
        actions = self._actions
        if self._internals.policy.actions.continuous:
            actions = self._sampled("actions").cpu().numpy().reshape(actions.shape).copy()
        return {
            "actions": actions,
            "clipped_actions": self._actions,
            "n_steps": self._row,
            "n_rollout_steps": self._rows,
            "iteration": self._iteration,
        }

    def _end_step(self, ended: list[int], rewards: Array, dones: Array) -> None:
        if self._has_callbacks:
            step = Step(self._model._last_obs, self._episode_starts, rewards)
            self._rollout.steps.append(step)
            self._episode_starts = dones
            if self._row == 0:
                self._callbacks.on_rollout_end()

    def _before_rollout(self) -> None:
        self._rollout.steps.clear()
        self._callbacks.on_rollout_start()

    def _after_update(self, report: Report) -> None:
        """As in Stable-Baselines3, a table has a rollout's episodes and the previous update."""
        self._iteration += 1
        if self._is_due(self._iteration):
            self._record_metrics()
            self._model.dump_logs(self._iteration)
