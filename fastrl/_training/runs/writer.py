"""Writes everything in a run folder. With several ranks, only rank 0 does."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fastrl._config.run import RunSettings
from fastrl._config.schedules import Budget
from fastrl._training.checkpoint.format import read_checkpoint
from fastrl._training.evaluation import Evaluation
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.checkpointer import CheckpointManager, timesteps_of
from fastrl._training.runs.logger import MetricLogger
from fastrl._training.runs.run_dir import SUMMARY, RunFolder, checkpoint_path
from fastrl._training.runs.summary import make_summary, resolved_config
from fastrl._utils.errors import FastRLError, log


def _open_folder(agent: AgentInternals, run: RunSettings) -> RunFolder:
    if run.resume is None:
        path = None if run.run_dir is None else Path(run.run_dir).expanduser()
        return RunFolder.create(path, f"{agent.algo}_{agent.require_env_factory().name}")
    folder = RunFolder(Path(run.resume).expanduser())
    last = checkpoint_path(folder.path, "last")
    try:
        stored = timesteps_of(read_checkpoint(last)) if last.exists() else 0
        if stored != agent.trainer.counters.timesteps:
            raise FastRLError(
                f"{folder.path} stands at {stored:,} steps and the agent at"
                f" {agent.trainer.counters.timesteps:,}: to resume a run, load its last checkpoint"
            )
    except FastRLError:
        folder.close()
        raise
    return folder


class RunWriter:
    """The `stack` that it is given closes the files that it opens."""

    def __init__(
        self,
        stack: ExitStack,
        agent: AgentInternals,
        run: RunSettings,
        total: Budget,
        workers: int | None,
    ) -> None:
        self._agent, self._started = agent, time.perf_counter()
        self._folder = stack.enter_context(closing(_open_folder(agent, run)))
        self.path = self._folder.path
        self._folder.write_config(resolved_config(agent, run, workers))
        # It would describe an earlier end of the run.
        (self.path / SUMMARY).unlink(missing_ok=True)
        self.logs = MetricLogger(
            self.path, agent.trainer.counters.timesteps, as_csv=run.csv, as_events=run.tensorboard
        )
        stack.callback(self.logs.close)
        self.checkpoints = CheckpointManager(
            self.path, run, total, agent.snapshot, agent.trainer.state.replay
        )

    def save_now(self) -> None:
        self.checkpoints.copy()
        self.logs.flush()
        self.checkpoints.save()

    def conclude(self, ending: str, evaluation: Evaluation | None = None) -> dict[str, Any]:
        counters = self.checkpoints.latest.record["counters"]
        seconds = time.perf_counter() - self._started
        summary = make_summary(self._agent, counters, ending, seconds, evaluation)
        self._folder.write_summary(summary)
        return summary

    def salvage(self, error: BaseException) -> None:
        """Saves what it can after a failure. It needs nothing of the other ranks, which may be
        gone.
        """
        interrupted = isinstance(error, KeyboardInterrupt)
        try:
            self.checkpoints.save()
            self.conclude("interruption" if interrupted else "error")
            # After an error, the latest reports may be what explains it.
            if interrupted:
                self.logs.rewind(saved := timesteps_of(self.checkpoints.latest))
                log.warning(f"saved at {saved:,} steps: fastrl train --resume {self.path}")
        except FastRLError as second:
            log.warning("the latest state could not be saved: %s", second)
