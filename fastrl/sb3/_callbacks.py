"""The callbacks that `learn` takes, and the `locals` that they see."""

from collections.abc import Callable, Mapping
from typing import Any

from fastrl._training.callbacks import Callback
from fastrl._utils.errors import FastRLError


class MissingLocal(FastRLError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Locals(dict[str, Any]):
    """Entries that would cost every step a pass of a network are computed when they are read."""

    def __init__(self, entries: Mapping[str, Any], lazy: Mapping[str, Callable[[], Any]]) -> None:
        super().__init__(entries)
        self._lazy = lazy

    def __missing__(self, name: str) -> Any:
        if name in self._lazy:
            return self._lazy[name]()
        raise MissingLocal(
            f"a callback's locals have no {name!r} at this point. In fastrl.sb3, they now have"
            f" {', '.join(sorted({*self, *self._lazy}))}"
        )

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._lazy

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class StepCallbacks:
    """Calls Stable-Baselines3's callbacks, and functions of `(locals, globals)`.

    `others` are fastrl's own callbacks, which the agent calls.
    """

    def __init__(self, given: Any) -> None:
        self.objects: list[Any] = []
        self._functions: list[Callable[[Any, Any], Any]] = []
        self.others: list[Callback] = []
        for one in given if isinstance(given, list | tuple) else [given]:
            self._add(one)

    def _add(self, one: Any) -> None:
        if isinstance(one, type):
            raise FastRLError(f"a callback must be an instance, and not the class {one.__name__}")
        if isinstance(one, Callback):
            self.others.append(one)
        elif hasattr(one, "init_callback") and hasattr(one, "on_step"):
            self.objects.append(one)
        elif callable(one):
            self._functions.append(one)
        elif one is not None:
            raise FastRLError(
                "a callback must be a BaseCallback, a function of (locals, globals) or a"
                f" fastrl.Callback, not {one!r}"
            )

    def __bool__(self) -> bool:
        return bool(self.objects or self._functions)

    def on_training_start(self, model: Any, variables: Locals) -> None:
        self._locals = variables
        for callback in self.objects:
            callback.init_callback(model)
        for callback in self.objects:
            callback.on_training_start(variables, globals())

    def on_step(self, variables: dict[str, Any]) -> bool:
        """Every callback is called, even after one has asked to stop."""
        self._locals.update(variables)
        go_on = True
        for callback in self.objects:
            callback.update_locals(variables)
            go_on = bool(callback.on_step()) and go_on
        for function in self._functions:
            go_on = bool(function(self._locals, globals())) and go_on
        return go_on

    def on_rollout_start(self) -> None:
        for callback in self.objects:
            callback.on_rollout_start()

    def on_rollout_end(self) -> None:
        for callback in self.objects:
            callback.on_rollout_end()

    def on_training_end(self) -> None:
        for callback in self.objects:
            callback.on_training_end()
