"""Members that train in this process: together where they can share a GPU's launches, and
otherwise one after another.
"""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Hashable

from fastrl._config.fields import require_functions
from fastrl._config.schedules import Budget
from fastrl._experiments.lockstep.coefficients import launch_key, lockstep_obstacle
from fastrl._experiments.lockstep.members import Lockstep, State, position_of
from fastrl._experiments.lockstep.ppo import most_members
from fastrl._experiments.population.members import Members, Results
from fastrl._experiments.population.recipe import Recipe
from fastrl._training.agent import Agent, internals_of
from fastrl._training.agents import A2C, PPO
from fastrl._training.callbacks import Hooks, Report, Run
from fastrl._training.health import HealthCheck
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import log
from fastrl._utils.signals import deferring_signals

# A report costs the host time for each member. So the members' health is checked only after these
# updates, and after the last.
_CHECKED_UPDATES = (1, 8, 64, 512, 4096)
_SECONDS_BETWEEN_REPORTS = 0.25


def can_share_launches(recipe: Recipe, agent: AgentInternals) -> bool:
    """It says what rules that out, if the user has reason to expect it."""
    if agent.backend.gpu is None or recipe.algorithm not in (PPO, A2C):
        return False
    if obstacle := lockstep_obstacle(agent, agent.backend.gpu):
        log.warning("%s", obstacle.sentence("sharing the GPU's launches among the members"))
    return obstacle is None


@dataclasses.dataclass
class _Batch:
    """Members that share launches."""

    lockstep: Lockstep
    like: AgentInternals
    rows: dict[int, int]
    """Each member's row. A member that has left is no longer listed."""
    health: dict[int, HealthCheck] = dataclasses.field(default_factory=dict)


class InProcess(Members):
    """A member is a row of a `_Batch`, an agent, or both if the user has asked for its agent."""

    def __init__(self, recipe: Recipe, results: Results, *, shares_launches: bool) -> None:
        self._recipe, self._results = recipe, results
        self._agents: dict[int, Agent] = {}
        self._batches: list[_Batch] = []
        self._batch_of: dict[int, _Batch] = {}
        self._failed_states: dict[int, State] = {}
        if not shares_launches:
            return
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for member, own in enumerate(recipe.parsed):
            alike[launch_key(own)].append(member)
        with results.warnings_of(None):
            if len(alike) > 1:
                log.warning(
                    f"only members that differ in nothing but seeds and coefficients share the"
                    f" GPU's launches, so these train in {len(alike):,} turns"
                )
            for members in alike.values():
                if len(members) > 1:
                    self._add_batches(members)

    def _add_batches(self, members: list[int]) -> None:
        first = self._recipe.make(members[0])
        first.close()
        like = internals_of(first)
        if like.backend.gpu is None or not can_share_launches(self._recipe, like):
            return
        require_functions(like.settings)
        size = most_members(like, like.backend.gpu)
        for start in range(0, len(members), size):
            part = members[start : start + size]
            settings = [dataclasses.replace(like.settings, **self._recipe.parsed[m]) for m in part]
            batch = _Batch(Lockstep(like, settings), like, {m: row for row, m in enumerate(part)})
            self._batches.append(batch)
            self._batch_of |= dict.fromkeys(part, batch)

    def agent(self, member: int) -> Agent:
        if member not in self._agents:
            with self._results.warnings_of(member):
                agent = self._recipe.make(member)
            state = self._failed_states.pop(member, None)
            if batch := self._batch_of.get(member):
                state = batch.lockstep.state_of(batch.rows[member])
            if state is not None:
                agent.close()  # It needs no rollout of its own unless it trains alone.
                internals_of(agent).load_state(*state)
            self._agents[member] = agent
        return self._agents[member]

    def learn(self, timesteps: int) -> None:
        for member, agent in self._agents.items():
            if member in self._batch_of:
                self._take_back(member, internals_of(agent))
        alone = [member for member in range(len(self._recipe)) if member not in self._batch_of]
        for batch in self._batches:
            if batch.rows:
                try:
                    self._learn_together(batch, timesteps)
                finally:
                    batch.lockstep.release()
                    self._publish(batch)
        for member in alone:
            self._learn_alone(member, timesteps)

    def _take_back(self, member: int, agent: AgentInternals) -> None:
        """The user may have changed the agent's weights or coefficients, or trained it further."""
        batch = self._batch_of[member]
        lockstep, row = batch.lockstep, batch.rows[member]
        is_alike = launch_key(vars(agent.settings)) == launch_key(vars(lockstep.settings[row]))
        if is_alike and position_of(agent) == lockstep.position:
            lockstep.load(row, agent)
            return
        log.warning(
            f"member {member} now differs from the others in its steps or in more than"
            " coefficients, so it no longer shares their launches"
        )
        self._leave(member)

    def _leave(self, member: int) -> None:
        batch = self._batch_of.pop(member)
        batch.lockstep.is_active[batch.rows.pop(member)] = False

    def _learn_together(self, batch: _Batch, timesteps: int) -> None:
        lockstep, results, shown, due = batch.lockstep, self._results, 0, 0.0
        with results.warnings_of(None):
            if not lockstep.updates:  # This gives the warnings of a first `learn`, and no more.
                batch.like.run(Budget(timesteps), Hooks(None, None)).close()
            progress = lockstep.begin(Budget(timesteps))
        members = {row: member for member, row in batch.rows.items()}
        while batch.rows and not progress.is_over:
            with deferring_signals():  # Half an update would leave the members in no known state.
                for row, error in lockstep.update(progress).items():
                    self._fail(members[row], lockstep.state_of(row), error)
            if lockstep.updates in _CHECKED_UPDATES and not progress.is_over:
                self._report(batch)
            if results.advance and batch.rows and (time.monotonic() > due or progress.is_over):
                new, shown = progress.used[0] - shown, progress.used[0]
                results.advance(
                    new * len(members), lockstep.report(next(iter(batch.rows.values())))
                )
                due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def _fail(self, member: int, state: State, error: Exception) -> None:
        if member in self._agents:
            internals_of(self._agents[member]).load_state(*state)
        else:
            self._failed_states[member] = state
        self._leave(member)
        self._results.fail(member, error)

    def _report(self, batch: _Batch) -> None:
        lockstep, hooks = batch.lockstep, Hooks(None, None)
        for member, row in batch.rows.items():
            report = lockstep.report(row)
            if member not in batch.health:
                batch.health[member] = HealthCheck(lockstep.policy, lockstep.settings[row])
            with self._results.warnings_of(member):
                batch.health[member].after_update(report)
            self._results.reports[member] = hooks.after_update(report, ())

    @deferring_signals()
    def _publish(self, batch: _Batch) -> None:
        if not batch.lockstep.updates:
            return
        self._report(batch)
        for member in batch.rows.keys() & self._agents.keys():
            state = batch.lockstep.state_of(batch.rows[member])
            internals_of(self._agents[member]).load_state(*state)

    def _learn_alone(self, member: int, timesteps: int) -> None:
        results = self._results
        try:
            agent = self.agent(member)
            seen = agent.num_timesteps

            def on_update(run: Run, report: Report) -> None:
                nonlocal seen
                results.reports[member] = dict(report)
                if results.advance:
                    results.advance(report["timesteps"] - seen, report)
                seen = report["timesteps"]

            with results.warnings_of(member):
                agent.learn(timesteps, on_update, progress_bar=False)
        except Exception as error:
            results.fail(member, error)

    def close(self) -> None:
        for agent in self._agents.values():
            agent.close()
