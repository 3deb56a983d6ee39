"""What the off-policy classes add to a model: the replay buffer and exploration."""

from typing import Any

from fastrl._config import rl_zoo
from fastrl._config.off_policy import OffPolicySettings
from fastrl._models.greedy_policy import GreedyPolicy
from fastrl._utils.errors import FastRLError
from fastrl.sb3._arguments import TIME_LIMIT_KEY, as_table, noise_settings
from fastrl.sb3._bridge import Bridge
from fastrl.sb3._model import Model
from fastrl.sb3._normalization import NOT_NORMALIZED, RawSteps, normalizer_settings
from fastrl.sb3._off_policy_learning import OffPolicyLearning
from fastrl.sb3._replay import ReplayBufferView, load_buffer, save_buffer

# The logged losses, and a callback's changes to the hyperparameters, lag by up to this many steps.
_BRIDGE_REPORT_STEPS = 100


class OffPolicyModel(Model):
    _learning_class = OffPolicyLearning
    replay_buffer_kwargs: Any

    def _settings_for_env(self, vec_env: Any) -> dict[str, Any]:
        settings = super()._settings_for_env(vec_env)
        if vec_env is None:
            return settings | NOT_NORMALIZED | {"report_steps": OffPolicySettings.report_steps}
        return settings | normalizer_settings(vec_env) | {"report_steps": _BRIDGE_REPORT_STEPS}

    def _settings_for(self, name: str, value: Any) -> dict[str, Any]:
        if self._algo in rl_zoo.LIKE_SAC and name in ("target_update_interval", "gradient_steps"):
            interval = rl_zoo.target_update_interval(vars(self) | {name: value})
            return {name: value, "target_update_interval": interval}
        return super()._settings_for(name, value)

    @property
    def _bootstraps_time_limits(self) -> bool:
        options = as_table("replay_buffer_kwargs", self.replay_buffer_kwargs)
        return bool(options.get(TIME_LIMIT_KEY, True))

    def _why_stepped(self) -> str | None:
        if self._noise_to_call is not None:
            return "this action_noise must be called at every step"
        return None if self._bootstraps_time_limits else f"{TIME_LIMIT_KEY} is off"

    def _configure(self, bridge: Bridge) -> None:
        wrapper = self.get_vec_normalize_env()
        bridge.raw_steps = None if wrapper is None else RawSteps(wrapper, self._internals.policy)
        bridge.bootstraps_time_limits = self._bootstraps_time_limits

    def dump_logs(self, iteration: int = 0) -> None:
        """Writes the logger's table now."""
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        super().dump_logs(iteration)

    @property
    def replay_buffer(self) -> ReplayBufferView:
        """The agent's replay buffer, with `size`, `add`, `sample` and `reset`."""
        return ReplayBufferView(self)

    @replay_buffer.setter
    def replay_buffer(self, other: Any) -> None:
        if not isinstance(other, ReplayBufferView):
            raise FastRLError(
                "replay_buffer can be replaced only by that of another fastrl.sb3 model: pass"
                " other transitions to replay_buffer.add"
            )
        self.agent.replay_buffer.load_state_dict(other._buffer.state_dict())

    def save_replay_buffer(self, path: Any) -> None:
        """A path without a suffix gets `.pkl`, as scripts expect, but the file is no pickle."""
        save_buffer(self, path)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Loads what `save_replay_buffer` wrote. An unfinished episode is never continued."""
        load_buffer(self, path)


class DiscreteModel(OffPolicyModel):
    @property
    def exploration_rate(self) -> float:
        """The probability of a random action. Training sets it from its schedule."""
        return float(self._greedy_policy.epsilon)

    @exploration_rate.setter
    def exploration_rate(self, value: float) -> None:
        self._greedy_policy.epsilon.fill_(value)

    @property
    def _greedy_policy(self) -> GreedyPolicy:
        assert isinstance(self._internals.policy, GreedyPolicy)
        return self._internals.policy

    def __getattr__(self, name: str) -> Any:
        if name in ("q_net", "q_net_target", "quantile_net", "quantile_net_target"):
            return getattr(self.policy, name)
        return super().__getattr__(name)

    def dump_logs(self, iteration: int = 0) -> None:
        """Writes the logger's table now."""
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs(iteration)


class ContinuousModel(OffPolicyModel):
    action_noise: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("actor", "actor_target", "critic", "critic_target"):
            return getattr(self.policy, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "action_noise" and "agent" in vars(self):
            self._use_noise(value)
            self._lost = [lost for lost in self._lost if lost != name]
        super().__setattr__(name, value)

    def _follow_action_noise(self) -> None:
        # A model that has been loaded may have noise in its agent's settings alone.
        if self.action_noise is not None:
            self._use_noise(self.action_noise)

    def _use_noise(self, noise: Any) -> None:
        settings = noise_settings(noise, self._internals.policy.actions.size)
        self._noise_to_call = noise if settings is None else None
        self.agent.update_settings(**settings or {"noise_type": None})
