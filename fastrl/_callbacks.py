"""A caller's code, run as training goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastrl._errors import FastRLError

Report = dict[str, Any]


@dataclass(frozen=True)
class Episode:
    env_index: int
    total_reward: float
    """Raw and undiscounted."""
    length: int
    terminated: bool
    """Otherwise a time limit ended it."""
    info: dict[str, Any]
    """What its last step returned."""


class Run:
    """What a callback may do to the training that calls it."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self._stopping = False
        self._recorded: dict[str, list[float]] = {}

    def record(self, name: str, value: float) -> None:
        """Adds a metric to this update's report: the mean, if it is recorded several times."""
        self._recorded.setdefault(name, []).append(_number(name, value))

    def stop(self) -> None:
        """Makes this update the last."""
        self._stopping = True


class Callback:
    """Override any of these, and pass an instance to `learn`, `iterate` or `fastrl.train`."""

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        """For each episode that ended in a rollout, in order, after that rollout's update."""

    def on_update_end(self, run: Run, report: Report) -> None:
        """`report` holds the update's metrics, and those that were recorded before this call."""

    def on_run_end(self, run: Run) -> None:
        """Once, however the run ends."""


class _UpdateFunction(Callback):
    def __init__(self, function: Callable[[Run, Report], Any]) -> None:
        self._function = function

    def on_update_end(self, run: Run, report: Report) -> None:
        self._function(run, report)


def as_callbacks(callback: Any) -> list[Callback]:
    """None, a Callback, a function that stands for `on_update_end`, or a list of those."""
    if callback is None:
        return []
    if isinstance(callback, list | tuple):
        return [one for entry in callback for one in as_callbacks(entry)]
    if isinstance(callback, Callback):
        return [callback]
    if callable(callback) and not isinstance(callback, type):
        return [_UpdateFunction(callback)]
    raise FastRLError(
        f"a callback must be an instance of fastrl.Callback, or a function of (run, report), not"
        f" {callback!r}"
    )


class Hooks:
    """The callbacks of one run."""

    def __init__(self, agent: Any, callback: Any) -> None:
        self._run, self._callbacks = Run(agent), as_callbacks(callback)
        self.want_episodes = any(
            getattr(c.on_episode_end, "__func__", None) is not Callback.on_episode_end
            for c in self._callbacks
        )

    @property
    def stopping(self) -> bool:
        return self._run._stopping

    def after_update(self, report: Report, episodes: Sequence[Episode]) -> Report:
        """The report with what was recorded. What is not finite becomes None, as JSON needs."""
        run, own = self._run, set(report)
        run._recorded.clear()

        def merge() -> None:
            for name, values in run._recorded.items():
                if name in own:
                    raise FastRLError(f"a callback recorded {name}, which is a built-in metric")
                report[name] = sum(values) / len(values)

        report = _finite(report)
        for episode in episodes:
            for callback in self._callbacks:
                callback.on_episode_end(run, episode)
        for callback in self._callbacks:
            merge()
            callback.on_update_end(run, report)
        merge()
        return _finite(report) if self._callbacks else report

    def after_run(self) -> None:
        for callback in self._callbacks:
            callback.on_run_end(self._run)


def _number(name: Any, value: Any) -> float:
    try:
        if isinstance(name, str) and not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise FastRLError(f"a metric needs a name and one number, not {name!r} and {value!r}")


def _finite(report: Report) -> Report:
    def cleaned(name: str, value: Any) -> Any:
        if value is None or type(value) is int:
            return value
        return number if math.isfinite(number := _number(name, value)) else None

    return {name: cleaned(name, value) for name, value in report.items()}
