"""Writes everything in a run folder. With several ranks, only rank 0 does."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fastrl._config.run import RunSettings
from fastrl._config.schedules import Budget
from fastrl._envs.factory import EnvFactory
from fastrl._training.checkpoint.format import Snapshot
from fastrl._training.evaluation import Evaluation
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.checkpointer import CheckpointManager, timesteps_of
from fastrl._training.runs.config_edits import CHOSEN_FOR_THE_MACHINE
from fastrl._training.runs.logger import MetricLogger
from fastrl._training.runs.resume import require_resumable
from fastrl._training.runs.run_dir import SUMMARY, RunFolder, resume_command
from fastrl._training.runs.summary import make_summary, resolved_config
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.signals import deferring_signals


def _open_folder(agent: AgentInternals, run: RunSettings) -> RunFolder:
    if run.resume is None:
        path = None if run.run_dir is None else Path(run.run_dir).expanduser()
        return RunFolder.create(path, f"{agent.algo}_{agent.require_env_factory().name}")
    folder = RunFolder(Path(run.resume).expanduser())
    try:
        # Until the folder was locked, another process may have trained on in it.
        require_resumable(folder.path, agent.trainer.counters.timesteps)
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
        config = self._config = resolved_config(agent, run, workers)
        self._folder.write_config(config)
        # It would describe an earlier end of the run.
        (self.path / SUMMARY).unlink(missing_ok=True)
        self.logs = MetricLogger(
            self.path,
            agent.trainer.counters.timesteps,
            as_csv=run.csv,
            as_events=run.tensorboard,
            evaluates=run.eval_freq is not None,
        )
        stack.callback(self.logs.close)
        self.logs.write_settings(config)
        self.checkpoints = CheckpointManager(
            self.path, run, total, self._snapshot, agent.trainer.state.replay
        )

    def _snapshot(self) -> Snapshot:
        """Its record has the config's value wherever the settings may differ from it: by a choice
        for the machine, or by `update_settings`. Resuming can then tell those from an edit.
        """
        record, tensors = self._agent.snapshot()
        names = (*CHOSEN_FOR_THE_MACHINE, *sorted(self._agent.trainer.changed_settings))
        return Snapshot(record | {"run": {name: self._config[name] for name in names}}, tensors)

    @deferring_signals()
    def save_now(self) -> None:
        self.checkpoints.copy()
        self.logs.flush()
        self.checkpoints.save()

    def conclude(
        self,
        ending: str,
        evaluation: Evaluation | None = None,
        evaluated_in: EnvFactory | None = None,
    ) -> dict[str, Any]:
        counters = self.checkpoints.latest.record["counters"]
        seconds = time.perf_counter() - self._started
        summary = make_summary(self._agent, counters, ending, seconds, evaluation, evaluated_in)
        self._folder.write_summary(summary)
        if evaluation is not None:
            values = (evaluation.mean, evaluation.std, float(evaluation.lengths.mean()))
            self.logs.write_final_evaluation(values, counters["timesteps"])
        return summary

    @deferring_signals()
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
                log.warning(f"saved at {saved:,} steps: {resume_command(self.path)}")
        except FastRLError as second:
            log.warning("the latest state could not be saved: %s", second)
