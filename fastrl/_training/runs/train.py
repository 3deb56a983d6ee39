"""`fastrl.train`: trains an agent, and writes its run folder."""

import signal
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from fastrl._config.fields import names_of, parse_settings, require_functions
from fastrl._config.run import FEWEST_EPISODES_TO_JUDGE, RunSettings
from fastrl._distributed.base import Communicator, require_agreement
from fastrl._distributed.world import end_job
from fastrl._envs.factory import EnvFactory
from fastrl._envs.registry import import_registrar
from fastrl._training.agent import Agent, internals_of
from fastrl._training.callbacks import Callback, Hooks, Report, as_callbacks
from fastrl._training.checkpoint.init_from import load_weights
from fastrl._training.evaluation import SIDE_BY_SIDE, describe, evaluate_on
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.config_edits import (
    describe_edits,
    find_edits,
    is_same,
    require_applicable,
)
from fastrl._training.runs.eval_env import PeriodicEvaluation, eval_factory, warn_of_eval_env
from fastrl._training.runs.logger import tensorboard_writer_type
from fastrl._training.runs.progress import Display
from fastrl._training.runs.resume import find_resume_point, require_resumable
from fastrl._training.runs.run_dir import CONFIG, read_metrics, read_run_config
from fastrl._training.runs.summary import opening_lines, resolved_config
from fastrl._training.runs.writer import RunWriter
from fastrl._utils.errors import FastRLError, Signalled, log
from fastrl._utils.signals import STOP_SIGNALS, die_by, raising_on


def meets_goal(settings: RunSettings, report: Report) -> bool:
    goal, score = settings.stop_at_return, report.get(settings.score)
    is_reliable = settings.eval_freq or report.get("episodes", 0) >= FEWEST_EPISODES_TO_JUDGE
    return bool(goal is not None and score is not None and score >= goal and is_reliable)


# All ranks must agree on these settings. The others concern the files, which only rank 0 writes.
_SHARED_BY_RANKS = ("stop_at_return", "eval_episodes", "eval_freq", "periodic_eval_episodes")
_TRAINED = (
    "trained {timesteps:,} steps in {train_seconds:.1f} s ({collect_seconds:.1f} collecting,"
    " {update_seconds:.1f} updating)"
)


def train(agent: Agent, callback: Any = None, **settings: Any) -> dict[str, Any]:
    """Trains an agent up to its `total_timesteps` and writes a run folder, as `fastrl train` does.

    Args:
        agent: a fastrl agent that was made or loaded with a budget, such as `total_timesteps`.
        callback: a `fastrl.Callback`, a function of `(run, report)`, or a list of those.
        settings: the run's settings, such as `run_dir`, `tensorboard` and `eval_freq`. With
            `resume=RUN`, the agent must be `fastrl.load(RUN)`. `eval_env` may be anything that an
            agent takes as `env`.

    Returns:
        The run's summary, as in its `summary.json`.
    """
    internals = internals_of(agent)
    if misplaced := [name for name in settings if name in vars(internals.settings)]:
        raise FastRLError(f"{misplaced[0]} is a setting of the agent: pass it where that is made")
    if "workers" in settings:
        raise FastRLError("workers is for the command line: start a script with mpirun -n")
    comm = internals.backend.comm
    with _saving_before_fatal_signals(), comm.together():
        run = run_settings(settings, comm)
        if "eval_env" in settings:
            import_registrar(run.eval_env)
        if run.resume is not None and comm.rank == 0:
            _check_resumed_agent(internals, run, Path(run.resume).expanduser())
        return run_training(agent, run, as_callbacks(callback))


@contextmanager
def _saving_before_fatal_signals() -> Iterator[None]:
    """A signal that would end the process at once still ends it, but after the run has saved."""
    fatal = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    with raising_on(fatal):
        try:
            yield
        except Signalled as error:
            if error.number in fatal:
                # The other ranks wait here for rank 0, or the launcher would kill it in its save.
                end_job(error, lambda cause: log.error("%s", cause))
                die_by(error.number)
            raise


def _check_resumed_agent(agent: AgentInternals, run: RunSettings, folder: Path) -> None:
    """The run's config is about to be rewritten from the agent, which must not undo an edit."""
    require_resumable(folder, agent.trainer.counters.timesteps)
    if (point := find_resume_point(folder)) is None:
        return
    edits = find_edits(folder, read_run_config(folder), point)
    values = resolved_config(agent, run, None)
    if undone := {n: edit for n, edit in edits.items() if is_same(values.get(n), edit.old)}:
        require_applicable(folder, undone)
        raise FastRLError(
            f"{folder / CONFIG} changes {describe_edits(undone)}, and the agent does not follow:"
            " pass the same to fastrl.load, or undo the edit"
        )
    point.warn_if_not_last()


def run_settings(given: dict[str, Any], comm: Communicator) -> RunSettings:
    """A resumed run keeps the stored settings that are not given again."""
    values = parse_settings(given, RunSettings)
    resume = comm.broadcast(values.get("resume"))
    if resume is not None:
        folder = Path(resume).expanduser()
        config = comm.from_root(lambda: read_run_config(folder))
        stored = {name: config[name] for name in names_of(RunSettings) if name in config}
        stored = parse_settings(stored, RunSettings)
        if Path(values.get("run_dir") or folder).expanduser().resolve() != folder.resolve():
            raise FastRLError(
                "resume goes on in the run's own folder, so it takes no other run_dir"
            )
        if values.get("init_from") not in (None, stored.get("init_from")):
            raise FastRLError("resume goes on from the run's own weights, so it takes no init_from")
        values = stored | values | {"resume": resume}
    return RunSettings(**values)


def run_training(
    public_agent: Agent,
    run: RunSettings,
    callbacks: list[Callback],
    origin: str = "",
    workers: int | None = None,
) -> dict[str, Any]:
    """Every rank calls this, and gets the summary. `workers` is recorded in the run's config."""
    steps = run_in_steps(public_agent, run, callbacks, origin, workers)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        summary: dict[str, Any] = end.value
        return summary
    except KeyboardInterrupt as interruption:
        steps.throw(interruption)  # It may have come between two steps, and the run must save.
        raise


def run_in_steps(
    public_agent: Agent,
    run: RunSettings,
    callbacks: list[Callback],
    origin: str = "",
    workers: int | None = None,
) -> Generator[None, None, dict[str, Any]]:
    """`run_training`, with a pause before each update, so that a group's runs can take turns."""
    agent = internals_of(public_agent)
    comm, total = agent.backend.comm, agent.settings.budget
    if not total.is_set:
        raise FastRLError("train needs a budget: make or load the agent with total_timesteps=")
    display = Display(comm, quiet=run.quiet)
    with comm.together(), ExitStack() as stack:
        evaluated_in = prepare_run(agent, run)
        final_factory = evaluated_in.original if run.eval_episodes else None
        warn_of_eval_env(run)
        writer = RunWriter(stack, agent, run, total, workers) if comm.rank == 0 else None
        if writer:
            display.say(f"{agent.algo} on {agent.require_env_factory().name} for {total}{origin}")
            for line in (*opening_lines(agent), f"run folder: {writer.path}"):
                display.say(line)
        evaluations: list[Callback] = []
        if run.eval_freq is not None:
            episodes, done = run.periodic_eval_episodes, agent.trainer.counters.timesteps
            evaluations = [PeriodicEvaluation(evaluated_in, run.eval_freq, episodes, done)]
        hooks = Hooks(public_agent, [*evaluations, *callbacks], evaluates=bool(evaluations))
        try:
            ending = yield from _learn(agent, run, hooks, writer, display)
        except BaseException as error:
            if writer:
                writer.salvage(error)
            raise
        summary = {}
        if writer:
            summary = writer.conclude(ending)
            display.say(_TRAINED.format(**summary))
        if final_factory is not None:
            seed = agent.settings.seed
            evaluation = evaluate_on(
                comm, agent, final_factory, run.eval_episodes, SIDE_BY_SIDE, seed
            )
            where = final_factory.backend
            if run.eval_env is not None:
                where += f", in {final_factory.name}"
            display.say(f"evaluation on {where}: {describe(evaluation)}")
            if writer:
                summary = writer.conclude(ending, evaluation, final_factory)
        return comm.broadcast(summary)


def prepare_run(agent: AgentInternals, run: RunSettings) -> EnvFactory:
    """Checks for what is missing before anything is written. Returns the evaluation's factory."""
    comm = agent.backend.comm
    require_functions(agent.settings)
    evaluated_in = eval_factory(agent, run)
    require_agreement(comm, {name: getattr(run, name) for name in _SHARED_BY_RANKS})
    if comm.rank == 0:
        if run.tensorboard:
            tensorboard_writer_type()
        if run.init_from is not None and (
            run.resume is None or not agent.trainer.counters.timesteps
        ):
            load_weights(agent, Path(run.init_from), run.vec_normalize)
    agent.trainer.broadcast_from_root()
    comm.vote(True)  # Rank 0 must write nothing until every rank has got this far.
    return evaluated_in


def _learn(
    agent: AgentInternals,
    run: RunSettings,
    hooks: Hooks,
    writer: RunWriter | None,
    display: Display,
) -> Generator[None, None, str]:
    """Trains, logs and saves. Returns what ended the training, for the summary."""
    comm, state = agent.backend.comm, agent.trainer.state
    total, counters = agent.settings.budget, state.counters
    done = counters.counts
    latest = read_metrics(writer.path)[-1:] if writer else []
    reached = comm.broadcast(any(meets_goal(run, report) for report in latest))
    if limit := "stop_at_return" if reached else total.spent_by(*done):
        log.warning("the run has reached its %s: raise that to train on", limit)
    else:
        reports = agent.run(total.less(*done), hooks)
        # A failure must reach the other ranks before the generator is closed, since closing it is a
        # vote to stop normally.
        unit, goal = total.shown
        progress = display.progress(unit, getattr(counters, unit), goal)
        with closing(reports), comm.together(), progress as show:
            yield
            for report in reports:
                if writer:
                    writer.logs.write(report)
                if plan := comm.broadcast(writer.checkpoints.plan(report) if writer else None):
                    state.gather(for_all=False)
                    if plan.saves:
                        state.replay.gather()
                    if writer:
                        writer.checkpoints.keep(plan, writer.logs.flush)
                show(report)
                if reached := meets_goal(run, report):
                    display.say(f"stopping: {run.score} has reached {run.stop_at_return:g}")
                    break
                yield
        state.gather(for_all=True)
        state.replay.gather()
    if writer:
        writer.save_now()
    if reached:
        return "stop_at_return"
    return total.spent_by(*counters.counts) or "callback"
