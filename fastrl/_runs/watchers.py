"""The callbacks that a run's settings ask for."""

from fastrl._callbacks import Callback, Report, Run
from fastrl._evaluation import SIDE_BY_SIDE, evaluate_on
from fastrl._settings.run import RunSettings

# The first few episodes to finish are the shortest, and say little.
_FEWEST_EPISODES_TO_STOP = 20


class PeriodicEvaluation(Callback):
    """On the backend that trains, since it runs often, and always on the same episodes."""

    def __init__(self, period: int, episodes: int, timesteps: int) -> None:
        self._period, self._episodes, self._timesteps = period, episodes, timesteps

    def on_update_end(self, run: Run, report: Report) -> None:
        earlier, self._timesteps = self._timesteps, report["timesteps"]
        if self._timesteps // self._period == earlier // self._period:
            return
        agent, source = run.agent, run.agent._env_source()
        side_by_side = self._episodes if source.backend == "native" else SIDE_BY_SIDE
        comm, seed = agent._backends.comm, agent._settings.seed
        result = evaluate_on(comm, agent, source, self._episodes, side_by_side, seed)
        run.record("eval_return_mean", result.mean)
        run.record("eval_return_std", result.std)
        run.record("eval_length_mean", result.lengths.mean())


def meets_goal(settings: RunSettings, report: Report) -> bool:
    goal, score = settings.stop_at_return, report.get(settings.score)
    is_telling = settings.eval_freq or report.get("episodes", 0) >= _FEWEST_EPISODES_TO_STOP
    return bool(goal is not None and score is not None and score >= goal and is_telling)


def watchers(settings: RunSettings, timesteps: int) -> list[Callback]:
    if settings.eval_freq is None:
        return []
    return [PeriodicEvaluation(settings.eval_freq, settings.periodic_eval_episodes, timesteps)]
