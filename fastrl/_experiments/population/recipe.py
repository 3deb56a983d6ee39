"""What a population is given, checked, and how each member is made from it."""

import copy
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from torch import nn

from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import FieldType
from fastrl._config.group import MOST_SEEDS, to_seeds
from fastrl._config.registry import parse_for
from fastrl._training.agent import Agent, spec_of
from fastrl._training.copying import copy_modules
from fastrl._utils.errors import FastRLError, counted

_SEEDS = FieldType("SEEDS", f"up to {MOST_SEEDS:,} seeds, such as range(10)", to_seeds)
# These decide how the members share the machine.
_THE_SAME_FOR_ALL = (*MACHINE_SETTINGS, "net_backend", "cnn", "encoder", "actor", "critic")


def _listed(name: str, values: Any) -> list[Any]:
    if name == "seed":
        raise FastRLError("a population takes its seeds as seeds=, and not in vary")
    if name in _THE_SAME_FOR_ALL:
        raise FastRLError(f"{name} cannot vary: give all members the same, as {name}=")
    is_scalar = getattr(values, "ndim", None) == 0
    if is_scalar or not isinstance(values, Iterable) or isinstance(values, str | Mapping | set):
        raise FastRLError(f"vary needs a list for {name}, with a value for each member")
    return list(islice(values, MOST_SEEDS + 1))


class Recipe:
    def __init__(
        self, algorithm: Any, env: Any, seeds: Any, vary: Any, settings: Mapping[str, Any]
    ) -> None:
        if not (isinstance(algorithm, type) and issubclass(algorithm, Agent)):
            raise FastRLError(f"algorithm must be a class such as fastrl.PPO, not {algorithm!r}")
        if not isinstance(vary, Mapping | None):
            raise FastRLError(f"vary must be a dict from settings to lists, not {vary!r}")
        self.algorithm, self._env, self.settings = algorithm, env, dict(settings)
        columns = {name: _listed(name, values) for name, values in (vary or {}).items()}
        if seeds is not None:
            if isinstance(seeds, int):
                raise FastRLError(f"seeds must list the seeds: for {seeds}, pass range({seeds})")
            columns["seed"] = list(_SEEDS.parse("seeds", seeds))
        if not columns:
            raise FastRLError("a population needs seeds, such as seeds=range(10), or vary")
        if twice := [name for name in columns if name in settings]:
            where = "seeds" if twice[0] == "seed" else "vary"
            raise FastRLError(f"{twice[0]} is given both for all members and in {where}")
        counts = {len(values) for values in columns.values()}
        if len(counts) > 1 or not 0 < max(counts) <= MOST_SEEDS:
            found = ", ".join(f"{counted(len(v), 'value')} of {n}" for n, v in columns.items())
            raise FastRLError(f"each member needs one value of each setting, but there are {found}")

        self._own = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        algo = spec_of(algorithm).algo
        self.parsed: list[dict[str, Any]] = []
        """The settings in which each member differs from the others."""
        for index, own in enumerate(self._own):
            try:
                self.parsed.append(parse_for(algo, own))
            except FastRLError as error:
                raise FastRLError(f"member {index}: {error}") from None

    def __len__(self) -> int:
        return len(self._own)

    def make(self, index: int) -> Agent:
        """Each member gets its own copy of any modules, and of an environment instance."""
        modules = {n: v for n, v in self.settings.items() if isinstance(v, nn.Module)}
        env = self._env
        if not (isinstance(env, str) or callable(env)):
            try:
                env = copy.deepcopy(env)
            except Exception as error:
                raise FastRLError(
                    f"each member needs its own environment, and this one cannot be copied"
                    f" ({error}): pass its id, or a function that makes one"
                ) from error
        return self.algorithm(env, **self.settings | copy_modules(modules, {}) | self._own[index])
