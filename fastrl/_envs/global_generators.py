"""Makes environments that draw from `random` or `np.random` repeat under a seed.

Those generators belong to the user's script. So fastrl gives them a seeded state only while it runs
environments, and puts the user's state back before the user's own code goes on.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from fastrl._utils.errors import log

# A swap takes about 0.1 ms, which would slow down the tiny updates of A2C. So if the environments
# draw nothing in their first updates, later updates are only spot-checked.
_UPDATES_ON_TRIAL = 256
_UPDATES_PER_CHECK = 64
# If two threads swapped at once, one of them would put back the other's state for the user's.
_SWAPPING = threading.RLock()


def seed_global_generators(key: int | str) -> None:
    random.seed(key)
    np.random.seed(random.getrandbits(32))


class _States(NamedTuple):
    python: Any
    numpy: dict[str, Any]

    @classmethod
    def read(cls) -> "_States":
        numpy: Any = np.random.get_state(legacy=False)
        # Unlike arrays, lists compare with ==, and NumPy loads them twenty times as fast.
        numpy["state"] = {name: np.asarray(x).tolist() for name, x in numpy["state"].items()}
        return cls(random.getstate(), numpy)

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    def differs_from(self, other: "_States") -> bool:
        return bool(self.python != other.python or self.numpy["state"] != other.numpy["state"])


class GlobalGenerators:
    """The environments' own state of `random` and `np.random`, seeded from all parts of `key`."""

    def __init__(self, *key: int | str) -> None:
        self._key = " ".join(map(str, key))
        self._states: _States | None = None
        self._swap_had_draws = self._updates_draw = False
        self._updates = 0

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Draws in this block go on from where those of the previous block stopped."""
        if not _SWAPPING.acquire(blocking=False):  # Waiting could hang threads that cooperate.
            yield
            return
        users = _States.read()
        try:
            if self._states is None:
                seed_global_generators(self._key)
                self._states = _States.read()
            self._states.install()
            yield
        finally:
            before, self._states = self._states, _States.read()
            users.install()
            _SWAPPING.release()
            self._swap_had_draws = before is not None and self._states.differs_from(before)

    def for_update(self, env_name: str) -> AbstractContextManager[None]:
        """Like `swapped_in`, but it costs next to nothing for environments that never draw."""
        self._updates += 1
        is_on_trial = self._updates <= _UPDATES_ON_TRIAL
        if self._updates_draw:
            return self.swapped_in()
        if is_on_trial or self._updates % _UPDATES_PER_CHECK == 0:
            return self._watching_for_draws(env_name, is_on_trial=is_on_trial)
        return nullcontext()

    @contextmanager
    def _watching_for_draws(self, env_name: str, *, is_on_trial: bool) -> Iterator[None]:
        self._swap_had_draws = False
        with self.swapped_in():
            yield
        self._updates_draw = self._swap_had_draws
        if self._updates_draw and not is_on_trial:
            log.warning(
                f"{env_name} has begun to draw from random or np.random only now, so this run may"
                " not repeat under its seed; draw from the environment's np_random instead"
            )
