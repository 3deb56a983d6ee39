"""Ordinary runs whose updates share a GPU's launches, for `fastrl train --seeds`."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import suppress
from typing import Any

from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.run import RunSettings
from fastrl._config.schedules import Budget
from fastrl._experiments.lockstep.coefficients import launch_key
from fastrl._experiments.lockstep.members import Lockstep, State, position_of
from fastrl._training.agent import Agent, agent_around, internals_of
from fastrl._training.callbacks import Callback, Hooks, Report
from fastrl._training.health import HealthCheck
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.train import run_in_steps


class _Member(AgentInternals):
    """Once it has joined a `Lockstep`, this agent's reports and checkpoints come from there.

    Its own tensors are brought up to date only when it is to be evaluated.
    """

    def __init__(self, agent: AgentInternals, eval_freq: int | None) -> None:
        vars(self).update(vars(agent))
        self._eval_freq = eval_freq
        self._place: tuple[Lockstep, int] | None = None

    def join(self, lockstep: Lockstep, row: int) -> None:
        lockstep.load(row, self)
        self._place = lockstep, row

    def state_copy(self) -> State:
        if self._place is None:
            return super().state_copy()
        lockstep, row = self._place
        return lockstep.state_of(row)

    def run(
        self, budget: Budget, hooks: Hooks, *, iterated: bool = False
    ) -> Generator[Report, None, None]:
        assert self._place is not None and isinstance(self.settings, OnPolicySettings)
        lockstep, row = self._place
        health, earlier = HealthCheck(self.policy, self.settings), self.trainer.counters.timesteps
        try:
            with suppress(GeneratorExit):  # The run has reached its goal.
                while earlier < lockstep.counters.timesteps:
                    report, period = lockstep.report(row), self._eval_freq
                    health.after_update(report)
                    if period and report["timesteps"] // period > earlier // period:
                        self.load_state(*self.state_copy())
                    earlier = report["timesteps"]
                    yield hooks.after_update(report, ())
            self.load_state(*self.state_copy())
        finally:
            hooks.after_run()


class RunInLockstep:
    """`on_end` gets the error that has ended the run, or None."""

    def __init__(
        self,
        agent: Agent,
        run: RunSettings,
        callbacks: list[Callback],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        agent.close()  # It needs no environments or rollout of its own.
        self.member, self._on_end = _Member(internals_of(agent), run.eval_freq), on_end
        public_agent = agent_around(type(agent), self.member)
        self._steps: Generator[None, None, Any] = run_in_steps(public_agent, run, callbacks)
        self.has_ended = False

    def step(self, error: BaseException | None = None) -> None:
        """Takes the run up to its next update, or to its end. An `error` ends it, and it saves."""
        if self.has_ended:
            return
        self.has_ended = True
        try:
            if error is None:
                next(self._steps)
            else:
                self._steps.throw(error)
            self.has_ended = False
        except StopIteration:
            self._on_end(None)
        except Exception as failure:
            self._on_end(failure)


def train_in_lockstep(runs: Sequence[RunInLockstep]) -> None:
    """Resumed runs may stand at different steps, and only those at the same step go together."""
    try:
        alike: dict[Hashable, list[RunInLockstep]] = defaultdict(list)
        for run in runs:
            run.step()
            if not run.has_ended:
                alike[launch_key(vars(run.member.settings)), position_of(run.member)].append(run)
        for together in alike.values():
            _train(together)
    except BaseException as error:
        for run in runs:
            with suppress(KeyboardInterrupt):
                run.step(error)
        raise


def _train(runs: Sequence[RunInLockstep]) -> None:
    like = runs[0].member
    lockstep = Lockstep(like, [run.member.settings for run in runs])
    progress = lockstep.begin(like.settings.budget.less(*like.trainer.counters.counts))
    for row, run in enumerate(runs):
        run.member.join(lockstep, row)
    while not all(run.has_ended for run in runs):
        # A step without an update tells a run that its budget is spent.
        errors = {} if progress.is_over else lockstep.update(progress)
        for row, run in enumerate(runs):
            run.step(errors.get(row))
            lockstep.is_active[row] = not run.has_ended
