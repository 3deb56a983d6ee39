"""Writes the source of the C function that the core calls, which is `UserEnv::Function`.

The function calls the user's methods, and encodes their results as a `StepCodec` lays them out.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._envs.compiled.layout import HEADER_WORDS, LIMIT_WORD, STEPS_WORD, WORD, Cell
from fastrl._envs.spaces import ActionCodec, Array, ObservationCodec
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.step_codec import StepCodec, width
from fastrl._envs.spaces.trees import Path, Space, assemble, branches, label
from fastrl._utils.errors import FastRLError

STEP, RESET = 1, 2
"""The values of `UserEnv::Call`."""
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_WRAPPER = """
def entry(call, state, shared, generator, action, row, outcome):
    try:
        run(open_instance(state, shared, generator), call, state, shared, action, row, outcome)
    except Exception:
        return 1
    return 0


def entry_that_raises(call, state, shared, generator, action, row, outcome):
    run(open_instance(state, shared, generator), call, state, shared, action, row, outcome)
"""


class Entry:
    """The source, and the globals that it needs.

    With `raw`, a row holds the bytes of each part of the observation in its own dtype, and then any
    mask. That is for users, to whom a float64 must not come back rounded.
    """

    def __init__(self, codec: StepCodec, *, raw: bool) -> None:
        self.raw, self.mask, self.row_size = raw, codec.mask, codec.size
        self._raw_cells: dict[Path, Cell] = {}
        leaves = codec.observations.leaves
        if raw:
            leaves, words = ObservationCodec(codec.spaces[0]).leaves, 0
            for leaf in leaves:
                dtype = np.dtype(leaf.space.dtype)
                self._raw_cells[leaf.path] = Cell(WORD * words, leaf.shape, dtype, dtype)
                words += math.ceil(math.prod(leaf.shape) * dtype.itemsize / WORD)
            self.mask = slice(2 * words, 2 * words + width(codec.mask))
            self.row_size = self.mask.stop + self.mask.stop % 2  # Each row begins at a word.
        self.helpers: dict[str, tuple[str, tuple[Any, ...]]] = {}
        """Maps a global to the function of jit/memory.py that makes it, with its arguments."""
        self.constants: dict[str, Any] = {}
        self.methods = ["reset_state", "step_state", "observe"]
        self.method_of_line: dict[int, str] = {}
        """For each line, the method whose result it handles."""
        self._codec, self._lines = (
            codec,
            ["def run(env, call, state, shared, action, row, outcome):"],
        )
        self._method = "reset_state"

        self._add(
            "terminated = False", f"if call == {RESET}:", "    env.reset_state(env.np_random)"
        )
        self._add_step()
        self._method = "observe"
        self._add("settle(env)", "observation = env.observe()")
        self._add_leaves(leaves, "observation", codec.spaces[0], 0)
        if codec.reads_state:
            self._add_privileged_state()
        if codec.task_spec.masks:
            self._add_mask()
        self._add("settle(env)")
        self.source = "\n".join(self._lines) + "\n\n" + _WRAPPER

    def _add(self, *lines: str) -> None:
        for line in lines:
            self._lines.append(f"    {line}")
            self.method_of_line[len(self._lines)] = self._method

    def _helper(self, maker: str, *arguments: Any) -> str:
        name = f"{maker}_{len(self.helpers)}"
        self.helpers[name] = (maker, arguments)
        return name

    def _constant(self, values: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.array(values, np.int64)
        return name

    def _columns(self, columns: slice) -> str:
        cell = Cell(4 * columns.start, (width(columns),), _FLOAT32, _FLOAT32)
        return f"{self._helper('viewer', cell)}(row)"

    def _add_step(self) -> None:
        self._method = "step_state"
        action = self._action(ActionCodec(self._codec.spaces[1]), self._codec.spaces[1], ())
        reward = self._helper("writer", Cell(0, (), _FLOAT64, _FLOAT64), "the reward")
        flag = self._helper("writer", Cell(WORD, (), np.dtype(np.bool_), _FLOAT64), "terminated")
        self._add(
            "else:",
            f"    reward, ended = env.step_state({action}, env.np_random)",
            f"    {reward}(outcome, reward)",
            f"    {flag}(outcome, ended)",
            "    terminated = word_at(outcome, 1) != 0",
        )

    def _action(self, codec: ActionCodec, space: Space, path: Path) -> str:
        if (children := branches(space)) is not None:
            parts = {key: self._action(codec, x, (*path, key)) for key, x in children.items()}
            if isinstance(space, spaces.Tuple):
                return f"({', '.join(parts.values())},)"
            return "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
        _, is_discrete, entries = codec.leaves[path]
        first, offsets = entries.start, codec.first_classes[entries].tolist()
        if not is_discrete:
            first += len(codec.segments)
            offsets = [0] * (entries.stop - entries.start) if codec.is_integer[entries][0] else None
        return f"{self._helper('action_reader', first, space.shape, offsets)}(action)"

    def _add_leaves(
        self, leaves: Sequence[Leaf], value: str, space: Space, first: int, indent: str = ""
    ) -> None:
        for leaf in leaves:
            lines, part, parent = [], value, space
            for key in leaf.path:
                children = branches(parent) or {}
                lines.append(f"{'_, ' * len(children)}= {part}")  # This checks the length.
                part, parent = f"{part}[{list(children).index(key)}]", children[key]
            dtype = leaf.space.dtype
            if dtype is None or (dtype.kind == "f" and dtype not in (_FLOAT32, _FLOAT64)):
                raise FastRLError(f"compiled code cannot observe {dtype}: use float32")
            columns = slice(first + leaf.columns.start, first + leaf.columns.stop)
            cell = Cell(4 * columns.start, leaf.shape, dtype, _FLOAT32)
            if self.raw:
                cell = self._raw_cells[leaf.path]
            write = self._helper("writer", cell, label("the observation", leaf.path))
            lines.append(f"{write}(row, {part})")
            if leaf.classes:
                firsts, counts = map(self._constant, leaf.classes)
                entries = self._helper("viewer", cell._replace(shape=(math.prod(leaf.shape),)))
                lines.append(f"check_classes({entries}(row), {firsts}, {counts})")
                if not self.raw:
                    lines.append(f"make_one_hot({self._columns(columns)}, {firsts}, {counts})")
            self._add(*(indent + line for line in lines))

    def decode(self, rows: Array) -> Any:
        """Returns a copy of the observations in raw rows, as a batch of the observation space."""

        def of_leaf(path: Path) -> Array:
            offset, shape, dtype, _ = self._raw_cells[path]
            content = rows.view(np.uint8)[:, offset : offset + math.prod(shape) * dtype.itemsize]
            return content.copy().view(dtype).reshape(len(rows), *shape)

        return assemble(self._codec.spaces[0], of_leaf)

    def _add_privileged_state(self) -> None:
        codec, key = self._codec, self._codec.task_spec.state_key
        assert codec.states is not None
        self._add("if not terminated:")
        if codec.has_state_key:
            self._add(f"    privileged = {self._part_of_observation(key)}")
        else:
            self._method = "state"
            self.methods.append("state")
            self._add("    privileged = env.state()")
        self._add_leaves(
            codec.states.leaves, "privileged", codec.states.space, codec.state.start, "    "
        )

    def _part_of_observation(self, key: str) -> str:
        return f"observation[{list(branches(self._codec.spaces[0]) or ()).index(key)}]"

    def _add_mask(self) -> None:
        codec = self._codec
        if codec.mask_key is not None:
            self._method, mask = "observe", self._part_of_observation(MASK_KEY)
        else:
            self._method, mask = "action_masks", "env.action_masks()"
            self.methods.append("action_masks")
        cell = Cell(4 * self.mask.start, (codec.masks.size,), _FLOAT32, _FLOAT32)
        segments = self._constant(ActionCodec(codec.spaces[1]).segments)
        steps = f"word_at(state, {STEPS_WORD - HEADER_WORDS}) + 1"
        self._add(
            "if not terminated:",
            f"    {self._helper('writer', cell, 'the action mask')}(row, {mask})",
            f"truncated = call == {STEP} and {steps} == word_at(shared, {LIMIT_WORD})",
            f"check_mask({self._columns(self.mask)}, {segments}, terminated, truncated)",
        )


def check_classes(entries: Any, firsts: Any, counts: Any) -> None:
    for entry in range(len(counts)):
        if not 0 <= int(entries[entry]) - firsts[entry] < counts[entry]:
            raise ValueError("the observation is not in its space")


def make_one_hot(columns: Any, firsts: Any, counts: Any) -> None:
    """The classes are in the first columns. It goes backwards, so as not to overwrite any."""
    stop = len(columns)
    for entry in range(len(counts) - 1, -1, -1):
        index, start = int(columns[entry]) - firsts[entry], stop - counts[entry]
        for column in range(start, stop):
            columns[column] = column == start + index
        stop = start


def check_mask(mask: Any, segments: Any, terminated: bool, truncated: bool) -> None:
    """As in `StepWriter`, an episode's last mask allows everything, unless a critic can use it."""
    is_usable, start = not terminated, 0
    for classes in segments:
        allowed = 0
        for column in range(start, start + classes):
            allowed += mask[column] != 0
        is_usable = is_usable and allowed > 0
        start += classes
    if not is_usable:
        if not (terminated or truncated):
            raise ValueError("the action mask allows no action, and its episode has not ended")
        for column in range(start):
            mask[column] = 1
