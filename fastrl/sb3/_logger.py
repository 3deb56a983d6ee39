"""The logger of a model: Stable-Baselines3's own if the script has imported it, or one like it."""

import glob
import numbers
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastrl._training.runs.logger import tensorboard_writer_type
from fastrl._utils.errors import FastRLError
from fastrl.sb3._library import imported


class _Table:
    name = "stdout"

    def write(self, values: Mapping[str, Any], step: int) -> None:
        rows, section = [], ""
        for tag, value in sorted(values.items()):
            group, slash, name = tag.partition("/")
            if slash and group != section:
                rows.append((f"{group}/", ""))
                section = group
            text = f"{value:<8.3g}" if isinstance(value, float) else str(value)
            rows.append((f"   {name}" if slash else tag, text))
        if rows:
            left, right = (max(len(row[side]) for row in rows) for side in (0, 1))
            lines = [f"| {name:<{left}} | {text:<{right}} |" for name, text in rows]
            rule = "-" * len(lines[0])
            print(rule, *lines, rule, sep="\n", flush=True)

    def close(self) -> None:
        pass


class _Events:
    name = "tensorboard"

    def __init__(self, folder: Path) -> None:
        self.writer = tensorboard_writer_type()(str(folder))

    def write(self, values: Mapping[str, Any], step: int) -> None:
        for tag, value in values.items():
            if isinstance(value, str):
                self.writer.add_text(tag, value, step)
            elif isinstance(value, numbers.Real | np.bool_):
                self.writer.add_scalar(tag, value, step)
            elif hasattr(value, "shape"):
                self.writer.add_histogram(tag, value, step)
            elif value is not None:
                raise FastRLError(f"{tag} is a {type(value).__name__}, which cannot be logged")
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Logger:
    def __init__(self, folder: Path | None, *, prints: bool) -> None:
        self.dir = None if folder is None else str(folder)
        self.output_formats: list[_Table | _Events] = [_Table()] if prints else []
        if folder is not None:
            self.output_formats.append(_Events(folder))
            if prints:
                print(f"Logging to {folder}")
        self.name_to_value: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._excluded: dict[str, Any] = {}

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key], self._excluded[key] = value, exclude or ()

    def record_mean(self, key: str, value: float | None, exclude: Any = None) -> None:
        if value is not None:
            self._counts[key] += 1
            mean = self.name_to_value[key]
            self.record(key, mean + (value - mean) / self._counts[key], exclude)

    def dump(self, step: int = 0) -> None:
        for output in self.output_formats:
            values = self.name_to_value.items()
            kept = {k: v for k, v in values if output.name not in self._excluded.get(k, ())}
            output.write(kept, step)
        for table in (self.name_to_value, self._counts, self._excluded):
            table.clear()

    def get_dir(self) -> str | None:
        return self.dir

    def close(self) -> None:
        for output in self.output_formats:
            output.close()


def make_logger(verbose: int, tensorboard_log: Any, name: str, *, is_new_run: bool) -> Any:
    """The events of each run go to a folder of their own, `name_1`, `name_2` and so on."""
    if (library := imported("utils")) is not None:
        return library.configure_logger(verbose, tensorboard_log, name, is_new_run)
    folder = None
    if tensorboard_log is not None:
        earlier = Path(tensorboard_log).glob(f"{glob.escape(name)}_*")
        endings = [path.name.removeprefix(f"{Path(name).name}_") for path in earlier]
        latest = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        folder = Path(tensorboard_log, f"{name}_{latest + 1 if is_new_run else latest}")
    return Logger(folder, prints=verbose > 0)
