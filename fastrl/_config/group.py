"""The settings of a group of runs that differ only in their seed."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastrl._config.fields import NATURAL, FieldType, optional, setting

MOST_SEEDS = 100_000


def _listed_seeds(value: Any) -> Iterator[int]:
    if isinstance(value, str):
        for word in re.sub(r"\s*-\s*", "-", value.strip("[] ")).replace(",", " ").split():
            first, last = map(NATURAL.convert, word.split("-") if "-" in word else (word, word))
            if last < first:
                raise ValueError
            yield from range(first, last + 1)
    elif isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        yield from map(NATURAL.convert, value)
    else:
        yield NATURAL.convert(value)


def to_seeds(value: Any) -> tuple[int, ...]:
    """Takes whole numbers, or text such as `0-4,10`. A seed may be repeated."""
    seeds = tuple(itertools.islice(_listed_seeds(value), MOST_SEEDS + 1))
    if not 1 <= len(seeds) <= MOST_SEEDS:
        raise ValueError
    return seeds


def _to_distinct_seeds(value: Any) -> tuple[int, ...]:
    seeds = to_seeds(value)
    if len(set(seeds)) < len(seeds):
        raise ValueError
    return tuple(sorted(seeds))


def format_seeds(seeds: Sequence[int]) -> str:
    """Writes ascending seeds as `--seeds` takes them, such as `0-4,10`."""
    words = []
    for _, pairs in itertools.groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]):
        first, *others = (seed for _, seed in pairs)
        words.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(words)


SEEDS = FieldType(
    "FIRST-LAST[,...]",
    f"up to {MOST_SEEDS:,} different seeds, as in 0-9 or 1,5,10-12",
    _to_distinct_seeds,
    takes_many_words=True,
)


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    seeds: tuple[int, ...] | None = setting(
        None,
        optional(SEEDS),
        "Train a group of runs side by side, one for each of these seeds, as in `0-9` or"
        " `1,5,10-12`. The runs go into the folders `seed_0`, `seed_1` and so on of `run_dir`.",
    )
