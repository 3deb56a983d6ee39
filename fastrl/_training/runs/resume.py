"""Finds the checkpoint that a run goes on from."""

from pathlib import Path
from typing import Any, NamedTuple

from fastrl._training.checkpoint.format import (
    DamagedCheckpointError,
    Snapshot,
    read_checkpoint,
    read_record,
)
from fastrl._training.runs.run_dir import (
    CHECKPOINTS,
    METRICS,
    SUMMARY,
    checkpoint_path,
    metric_lines,
    snapshot_steps,
)
from fastrl._utils.errors import FastRLError, log


class ResumePoint(NamedTuple):
    file: Path
    snapshot: Snapshot
    timesteps: int
    problems: list[str]
    """What is wrong with `last`, and with each other checkpoint that was passed over."""

    def warn_if_not_last(self) -> None:
        if self.problems:
            log.warning(
                f"{'; '.join(self.problems)}; so the run goes on from {self.file}, at"
                f" {self.timesteps:,} steps, and drops any later metrics"
            )


def _timesteps_in(file: Path, record: dict[str, Any]) -> int:
    try:
        return int(record["counters"]["timesteps"])
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise DamagedCheckpointError(f"{file} has damaged metadata: {error!r}") from None


def _read(file: Path, problems: list[str]) -> ResumePoint | None:
    """Returns None if the file is damaged, and adds that to `problems`."""
    try:
        snapshot = read_checkpoint(file)
        return ResumePoint(file, snapshot, _timesteps_in(file, snapshot.record), problems)
    except DamagedCheckpointError as error:
        problems.append(str(error))
        return None


def _holds_results(run: Path) -> bool:
    # A run logs its first update just before it first saves, so one line is not yet a result.
    has_metrics = (run / METRICS).exists() and sum(1 for _ in metric_lines(run)) > 1
    has_checkpoints = any((run / CHECKPOINTS).glob("*.safetensors"))
    return has_metrics or has_checkpoints or (run / SUMMARY).exists()


def find_resume_point(run: Path) -> ResumePoint | None:
    """Returns `last` if it is whole, and otherwise the newest checkpoint that is.

    None means that the run ended before it had any result, and can safely start again.
    """
    last, best = checkpoint_path(run, "last"), checkpoint_path(run, "best")
    problems: list[str] = []
    if not last.exists():
        problems.append(f"{last} does not exist")
    elif point := _read(last, problems):
        return point
    point = _read(best, problems) if best.exists() else None
    for steps in reversed(snapshot_steps(run)):
        if point is not None and point.timesteps > steps:
            break
        if numbered := _read(checkpoint_path(run, steps), problems):
            return numbered
    if point is None and _holds_results(run):
        raise FastRLError(
            f"{run} holds results but no whole checkpoint, and starting again would overwrite"
            f" them: {'; '.join(problems)}. To repeat the run in a new folder, pass its config.toml"
            " to --config"
        )
    return point


def require_resumable(run: Path, timesteps: int) -> None:
    """Raises unless an agent with these `timesteps` stands where the run goes on from."""
    last = checkpoint_path(run, "last")
    try:
        # In the usual case this spares a second pass over a large replay buffer.
        if last.exists() and _timesteps_in(last, read_record(last)) == timesteps:
            return
    except DamagedCheckpointError:
        pass
    point = find_resume_point(run)
    stored = point.timesteps if point else 0
    if stored != timesteps:
        source = point.file if point and point.problems else "its last checkpoint"
        raise FastRLError(
            f"{run} stands at {stored:,} steps and the agent at {timesteps:,}: to resume a run,"
            f" load {source}"
        )
