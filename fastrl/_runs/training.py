"""`fastrl.train`: an agent's training, with all that a run folder holds."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fastrl._agent import Agent
from fastrl._callbacks import Callback, as_callbacks
from fastrl._checkpoint import read_checkpoint
from fastrl._errors import FastRLError, log
from fastrl._evaluation import describe, evaluate
from fastrl._loading import load_weights
from fastrl._run_files import SUMMARY, checkpoint_path, read_metrics, read_run_config
from fastrl._runs import accounts
from fastrl._runs.folder import RunFolder
from fastrl._runs.keeper import Keeper, timesteps_of
from fastrl._runs.logs import Logs, tensorboard_writer_type
from fastrl._runs.progress import Display
from fastrl._runs.watchers import meets_goal, watchers
from fastrl._settings.run import RunSettings
from fastrl._settings.schema import names_of, parse_settings, require_functions

_TRAINED = (
    "trained {timesteps:,} steps in {train_seconds:.1f} s ({collect_seconds:.1f} collecting,"
    " {update_seconds:.1f} updating)"
)


def train(agent: Agent, callback: Any = None, **settings: Any) -> dict[str, Any]:
    """Trains an agent up to its `total_timesteps`, as `fastrl train` does. Returns the summary.

    Args:
        callback: as for `learn`.
        settings: those of the run and not of the agent, such as `run_dir`, `tensorboard` and
            `eval_freq`. With `resume=RUN`, the agent must be `fastrl.load(RUN)`.
    """
    if not isinstance(agent, Agent):
        raise FastRLError(f"agent must be a fastrl agent, not {type(agent).__name__}")
    if misplaced := [name for name in settings if name in vars(agent._settings)]:
        raise FastRLError(f"{misplaced[0]} is a setting of the agent: pass it where that is made")
    return run_training(agent, run_settings(settings), as_callbacks(callback))


def run_settings(given: dict[str, Any]) -> RunSettings:
    """A resumed run keeps those that are not given again."""
    values = parse_settings(given, RunSettings)
    if values.get("resume") is not None:
        folder = Path(values["resume"]).expanduser()
        config = read_run_config(folder)
        stored = {name: config[name] for name in names_of(RunSettings) if name in config}
        stored = parse_settings(stored, RunSettings)
        if Path(values.get("run_dir") or folder).expanduser().resolve() != folder.resolve():
            raise FastRLError(
                "resume goes on in the run's own folder, so it takes no other run_dir"
            )
        if values.get("init_from") not in (None, stored.get("init_from")):
            raise FastRLError("resume goes on from the run's own weights, so it takes no init_from")
        values = stored | values
    return RunSettings(**values)


def run_training(
    agent: Agent, run: RunSettings, callbacks: list[Callback], origin: str = ""
) -> dict[str, Any]:
    total = agent._settings.total_timesteps
    if total is None:
        raise FastRLError("train needs a budget: make or load the agent with total_timesteps=")
    # Whatever is missing must show before anything is written, and not after the training.
    require_functions(agent._settings)
    envs = agent._env_source()
    judge = envs.original if run.eval_episodes else None
    if run.tensorboard:
        tensorboard_writer_type()
    if run.init_from is not None and (run.resume is None or not agent.num_timesteps):
        load_weights(agent, Path(run.init_from))

    display = Display(quiet=run.quiet)
    with ExitStack() as stack:
        folder = stack.enter_context(closing(_open_folder(agent, run, envs.name)))
        folder.write_config(accounts.resolved_config(agent, run))
        (folder.path / SUMMARY).unlink(missing_ok=True)  # It would speak of an earlier end.
        logs = Logs(folder.path, agent.num_timesteps, as_csv=run.csv, as_events=run.tensorboard)
        stack.callback(logs.close)
        keeper = Keeper(folder.path, run, total, agent._snapshot)
        display.say(f"{agent._name} on {envs.name} for {total:,} steps{origin}")
        for line in (*accounts.opening_lines(agent), f"run folder: {folder.path}"):
            display.say(line)

        def conclude(ending: str, evaluation: Any = None) -> dict[str, Any]:
            summary = accounts.summary(agent, keeper.latest.record["counters"], ending, evaluation)
            folder.write_summary(summary)
            return summary

        try:
            ending = _learn(agent, run, callbacks, folder.path, logs, keeper, display)
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            try:
                keeper.save()
                conclude("interruption" if interrupted else "error")
                # After an error, the latest reports may be what explains it.
                if interrupted:
                    logs.rewind(saved := timesteps_of(keeper.latest))
                    log.warning(f"saved at {saved:,} steps: fastrl train --resume {folder.path}")
            except FastRLError as second:
                log.warning("the latest state could not be saved: %s", second)
            raise
        summary = conclude(ending)
        display.say(_TRAINED.format(**summary))
        if judge is not None:
            evaluation = evaluate(agent, judge, run.eval_episodes, seed=agent._settings.seed)
            display.say(f"evaluation on {judge.backend}: {describe(evaluation)}")
            summary = conclude(ending, evaluation)
        return summary


def _open_folder(agent: Agent, run: RunSettings, env_name: str) -> RunFolder:
    if run.resume is None:
        path = None if run.run_dir is None else Path(run.run_dir).expanduser()
        return RunFolder.create(path, f"{agent._name}_{env_name}")
    folder = RunFolder(Path(run.resume).expanduser())
    last = checkpoint_path(folder.path, "last")
    try:
        stored = timesteps_of(read_checkpoint(last)) if last.exists() else 0
        if stored != agent.num_timesteps:
            raise FastRLError(
                f"{folder.path} stands at {stored:,} steps and the agent at"
                f" {agent.num_timesteps:,}: to resume a run, load its last checkpoint"
            )
    except FastRLError:
        folder.close()
        raise
    return folder


def _learn(
    agent: Agent,
    run: RunSettings,
    callbacks: list[Callback],
    path: Path,
    logs: Logs,
    keeper: Keeper,
    display: Display,
) -> str:
    """Returns what ended the training."""
    total, done = agent._settings.total_timesteps or 0, agent.num_timesteps
    reached = any(meets_goal(run, report) for report in read_metrics(path)[-1:])
    if reached or done >= total:
        limit = "stop_at_return" if reached else "total_timesteps"
        log.warning("the run has reached its %s: raise that to train on", limit)
    else:
        reports = agent.iterate(total - done, [*watchers(run, done), *callbacks])
        with closing(reports), display.progress(done, total) as show:
            for report in reports:
                logs.write(report)
                keeper.after_update(report, logs.flush)
                show(report)
                if reached := meets_goal(run, report):
                    display.say(f"stopping: {run.score} has reached {run.stop_at_return:g}")
                    break
    keeper.copy()
    logs.flush()
    keeper.save()
    if reached:
        return "stop_at_return"
    return "total_timesteps" if agent.num_timesteps >= total else "callback"
