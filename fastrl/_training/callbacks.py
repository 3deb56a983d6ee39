"""Callbacks: the user's code, run as training goes."""

import difflib
import inspect
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from fastrl._collect.base import Episode
from fastrl._config.hints import USE_SB3_CLASSES
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._utils.errors import FastRLError, log

Report = dict[str, Any]
EVALUATION_METRICS = ("eval_return_mean", "eval_return_std", "eval_length_mean")
_Tallies = dict[str, tuple[float, int]]
"""The sum and the count of what was recorded under each name."""


class Run:
    """The training that is in progress, as a callback receives it."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        """The agent that is training."""
        self._stopping = False
        self._recorded: _Tallies = {}

    def record(self, name: str, value: float) -> None:
        """Adds a metric to this update's report. Several values of one metric are averaged."""
        number = _number(name, value)
        total, count = self._recorded.get(name, (0.0, 0))
        self._recorded[name] = (total + number, count + 1)

    def stop(self) -> None:
        """Ends training after this update, on every rank."""
        self._stopping = True


class Callback:
    """Override any of these methods, and pass an instance to `learn`, `iterate` or `train`."""

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        """Called for each episode that ended in a rollout, in order, after its update."""

    def on_update_end(self, run: Run, report: Report) -> None:
        """Called after each update. `report` has its metrics, and any that have been recorded."""

    def on_run_end(self, run: Run) -> None:
        """Called once when training ends, even if it ends with an error."""


class _UpdateFunction(Callback):
    def __init__(self, function: Callable[[Run, Report], Any]) -> None:
        self._function = function

    def on_update_end(self, run: Run, report: Report) -> None:
        self._function(run, report)


def as_callbacks(callback: Any) -> list[Callback]:
    """Takes None, a `Callback`, a function in place of `on_update_end`, or a list of those."""
    if callback is None:
        return []
    if isinstance(callback, list | tuple):
        return [one for entry in callback for one in as_callbacks(entry)]
    if isinstance(callback, Callback):
        return [callback]
    if callable(callback) and not isinstance(callback, type):
        return [_UpdateFunction(callback)]
    if hasattr(callback, "on_step") and hasattr(callback, "init_callback"):
        raise FastRLError(
            f"{type(callback).__name__} is called at every step, and an agent takes only a"
            f" fastrl.Callback. {USE_SB3_CLASSES}"
        )
    raise FastRLError(
        f"a callback must be an instance of fastrl.Callback, or a function of (run, report), not"
        f" {callback!r}"
    )


_HOOK_NAMES = ("on_episode_end", "on_update_end", "on_run_end")


def _looks_like_a_hook(name: str) -> bool:
    """It covers typing errors, and other libraries' hooks, such as Stable-Baselines3's."""
    if name in _HOOK_NAMES:
        return False
    is_close = bool(difflib.get_close_matches(name.lower(), _HOOK_NAMES, cutoff=0.8))
    return is_close or name.lstrip("_").startswith("on_") or name == "_init_callback"


def _names_used_by(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_used_by(constant)
    return names


def _warn_of_misnamed_methods(callback: Callback) -> None:
    """A method that another of the callback's methods uses is a helper, whatever its name."""
    methods, used = [], set()
    for name in dir(callback):
        member = inspect.getattr_static(callback, name, None)
        function = getattr(member, "__func__", member)  # For a static or a class method.
        if inspect.isfunction(function):
            methods.append(name)
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            used |= _names_used_by(code) - {name}
    for name in methods:
        if name not in used and _looks_like_a_hook(name):
            log.warning(
                f"{type(callback).__name__}.{name} will never be called: fastrl calls only a"
                " callback's on_episode_end, on_update_end and on_run_end"
            )


class Hooks:
    """The callbacks of one run. `evaluates` says that the run reports `EVALUATION_METRICS`."""

    def __init__(self, agent: Any, callback: Any, *, evaluates: bool = False) -> None:
        self._reserved = EVALUATION_METRICS if evaluates else ()
        self._renamed: set[str] = set()
        self._run, self._callbacks = Run(agent), as_callbacks(callback)
        for one in self._callbacks:
            _warn_of_misnamed_methods(one)
        self.want_episodes = any(
            getattr(c.on_episode_end, "__func__", None) is not Callback.on_episode_end
            for c in self._callbacks
        )

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @property
    def stopping(self) -> bool:
        return self._run._stopping

    def after_update(
        self, report: Report, episodes: Sequence[Episode], comm: Communicator = SINGLE_PROCESS
    ) -> Report:
        """Runs the callbacks, and returns the report with the metrics that they recorded.

        Values that are not finite become None, since JSON lacks them. Ranks may have different
        callbacks, so each makes exactly two exchanges, however many it has.
        """
        if not self._callbacks and comm.size == 1:
            return _finite(report)
        run, own = self._run, set(report)
        run._recorded, pooled = {}, _Tallies()

        def pool() -> None:
            nonlocal pooled
            recorded, run._stopping = comm.reduce(
                (run._recorded, run._stopping), lambda a, b: (_added(a[0], b[0]), a[1] or b[1])
            )
            run._recorded, pooled = {}, _added(pooled, recorded)

        def merge() -> None:
            for name, (total, count) in _added(pooled, run._recorded).items():
                if name in own:
                    raise FastRLError(f"a callback recorded {name}, which is a built-in metric")
                report[self._key_for(name)] = total / count

        report = _finite(report)
        for episode in episodes:
            for callback in self._callbacks:
                callback.on_episode_end(run, episode)
        pool()
        for callback in self._callbacks:
            merge()
            callback.on_update_end(run, report)
        pool()
        merge()
        return _finite(report) if self._callbacks or pooled else report

    def _key_for(self, name: str) -> str:
        """The evaluation's metrics choose the best checkpoint, so nothing may mix with them."""
        if name not in self._reserved:
            return name
        if name not in self._renamed:
            self._renamed.add(name)
            log.warning(f"the recorded {name} is reported as custom/{name}, since eval_freq is set")
        return f"custom/{name}"

    def after_run(self) -> None:
        for callback in self._callbacks:
            callback.on_run_end(self._run)


def _added(first: _Tallies, second: _Tallies) -> _Tallies:
    both = dict(first)
    for name, (total, count) in second.items():
        earlier = both.get(name, (0.0, 0))
        both[name] = (earlier[0] + total, earlier[1] + count)
    return both


def _number(name: Any, value: Any) -> float:
    try:
        if isinstance(name, str) and not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise FastRLError(f"a metric needs a name and one number, not {name!r} and {value!r}")


def _finite(report: Report) -> Report:
    cleaned = dict(report)
    for name, value in report.items():
        if value is not None and type(value) is not int:
            number = value if type(value) is float else _number(name, value)
            cleaned[name] = number if math.isfinite(number) else None
    return cleaned
