"""The methods that all of Stable-Baselines3's algorithms have."""

import math
import time
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from fastrl._config.fields import BOOLEAN, COUNT, number, optional, text
from fastrl._config.schedules import Code
from fastrl._utils.errors import FastRLError, log
from fastrl.sb3 import _files
from fastrl.sb3._base import ModelBase
from fastrl.sb3._bridge import NO_ENV, Bridge
from fastrl.sb3._callbacks import StepCallbacks
from fastrl.sb3._envs import channels_first
from fastrl.sb3._learning import Learning
from fastrl.sb3._logger import Logger, make_logger
from fastrl.sb3._normalization import denormalized
from fastrl.sb3._policy import PolicyModule, policy_module
from fastrl.sb3._rebuilding import open_envs

ModelT = TypeVar("ModelT", bound="Model")


class Model(ModelBase):
    _learning_class: ClassVar[type[Learning]]

    def _learn(self: ModelT, variables: Mapping[str, Any]) -> ModelT:
        """Takes the `locals()` of `learn`."""
        asked = math.ceil(number(0).parse("total_timesteps", variables["total_timesteps"]))
        resets = BOOLEAN.parse("reset_num_timesteps", variables["reset_num_timesteps"])
        log_interval = optional(COUNT).parse("log_interval", variables["log_interval"])
        log_name = text("NAME").parse("tb_log_name", variables["tb_log_name"])
        shows_bar = BOOLEAN.parse("progress_bar", variables["progress_bar"])
        callbacks = StepCallbacks(variables["callback"])
        self._require_trainable()
        self._follow_action_noise()
        why_stepped = "a callback runs at every step" if callbacks else self._why_stepped()
        self._prepare_envs(why_stepped, resets=resets)

        if resets:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer.clear()
            self.ep_success_buffer.clear()
        self._num_timesteps_at_start, self.start_time = self.num_timesteps, time.time_ns()
        self._total_timesteps = self.num_timesteps + asked
        if not self._has_custom_logger:
            if isinstance(self._logger, Logger):
                self._logger.close()
            self._logger = make_logger(
                self.verbose, self.tensorboard_log, log_name, is_new_run=resets
            )
        # Schedules run from the count's zero to the end of this call, as in Stable-Baselines3.
        timesteps = asked + -asked % (self._internals.settings.rollout_steps * self.n_envs)
        self._internals.trainer.counters.timesteps = self.num_timesteps
        self.agent.update_settings(total_timesteps=self.num_timesteps + timesteps or None)
        try:
            learning = self._learning_class(self, callbacks, log_interval)
            variables = {**variables, "total_timesteps": self._total_timesteps}
            learning.run(timesteps, variables, progress_bar=shows_bar)
        finally:
            self.agent.update_settings(total_timesteps=None)
        return self

    def _require_trainable(self) -> None:
        if self._internals.trainer.is_running:
            raise FastRLError("learn cannot be called from one of its own callbacks")
        if self._bridge is not None and self._vec_env is None:
            raise FastRLError(NO_ENV)
        values = vars(self._internals.settings).items()
        lost = [name for name, v in values if isinstance(v, Code) and v.function is None]
        if lost := lost + self._lost:
            raise FastRLError(
                f"the file could not hold the code of {' and '.join(lost)}: to train, give it"
                f" again, as in {type(self).__name__}.load(path, env, {lost[0]}=...)"
            )

    def _prepare_envs(self, why_stepped: str | None, *, resets: bool) -> None:
        internals = self._internals
        if self._bridge is None and self._vec_env is not None:
            why_stepped = "get_env() has handed that out, and the script may have changed it"
        if self._bridge is not None or why_stepped:
            factory = internals.require_env_factory()
            if factory.backend in ("native", "numba"):
                log.warning(
                    f"training steps {factory.name} in Python, which is much slower than the"
                    f" compiled version, since {why_stepped}"
                )
            self.get_env()
            bridge = self._connect()
            self._internals.env_id = internals.env_id
            self._configure(bridge)
            if resets or bridge.last_observations is None:
                self._last_obs = bridge.vec_env.reset()
        open_envs(self._internals)
        if resets:
            self._internals.trainer.restart_episodes()
        # The script's callbacks and environments share the global generators that it has seeded.
        if self._bridge is not None:
            self._internals.trainer.generators = None

    def _why_stepped(self) -> str | None:
        """A reason why Python must see every step, besides callbacks, if there is one."""
        return None

    def _configure(self, bridge: Bridge) -> None:
        """Tells the bridge what this kind of model needs of it."""

    @property
    def _seconds(self) -> float:
        return max(time.time_ns() - self.start_time, 1) / 1e9

    @property
    def _current_progress_remaining(self) -> float:
        return 1 - self.num_timesteps / self._total_timesteps if self._total_timesteps else 1.0

    @property
    def logger(self) -> Any:
        """The logger of the latest call of `learn`, or the one that `set_logger` was given."""
        if self._logger is None:
            self._logger = make_logger(self.verbose, None, "", is_new_run=True)
        return self._logger

    def set_logger(self, logger: Any) -> None:
        """Takes a logger of Stable-Baselines3's, in place of `verbose` and `tensorboard_log`."""
        if not (hasattr(logger, "record") and hasattr(logger, "dump")):
            raise FastRLError(f"logger must have the methods record and dump, unlike {logger!r}")
        self._logger, self._has_custom_logger = logger, True

    def _dump(self) -> None:
        record, seconds = self.logger.record, self._seconds
        if self.ep_info_buffer:
            for tag, key in (("rollout/ep_rew_mean", "r"), ("rollout/ep_len_mean", "l")):
                record(tag, float(np.mean([episode[key] for episode in self.ep_info_buffer])))
        if self.ep_success_buffer:
            record("rollout/success_rate", float(np.mean(self.ep_success_buffer)))
        record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    def dump_logs(self, iteration: int = 0) -> None:
        """Writes the logger's table now."""
        if iteration:
            self.logger.record("time/iterations", iteration, exclude="tensorboard")
        self._dump()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """Returns `(action, state)` for one observation or a batch. It samples by default."""
        return self._predict(observation, state, episode_start, deterministic, None)

    def _predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, Any]:
        internals = self._internals
        if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
            raise FastRLError(
                "predict got a tuple, such as the (observation, info) of a gymnasium.Env's reset:"
                " pass the observation alone"
            )
        observation = channels_first(observation, self._images)
        if internals.settings.normalize_obs:
            keys = internals.settings.norm_obs_keys
            observation = denormalized(observation, internals.policy, keys)
        given = state if self._is_recurrent else None
        actions, next_state = internals.predictor.predict(
            observation, given, episode_start, deterministic, masks
        )
        if isinstance(actions, np.generic):
            actions = np.asarray(actions)
        return actions, next_state if self._is_recurrent else state

    @property
    def policy(self) -> PolicyModule:
        """A torch module of the agent's live layers, under Stable-Baselines3's names."""
        if vars(self)["_policy"] is None:
            vars(self)["_policy"] = policy_module(self)
        module: PolicyModule = vars(self)["_policy"]
        return module

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own view of its own agent, and its own logger."""
        state = {name: value for name, value in vars(self).items() if name != "rollout_buffer"}
        return state | {"_policy": None, "_logger": None, "_has_custom_logger": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._bridge is not None:
            self._vec_env = self._bridge.instance

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """Returns `{"policy": state_dict}`. The optimisers' state is only in a saved file."""
        return {"policy": self.policy.state_dict()}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Loads the weights of a saved model, or those that `get_parameters` has returned."""
        parameters = load_path_or_dict
        if not isinstance(parameters, Mapping):
            parameters = {"policy": _files.read_weights(self, load_path_or_dict)}
        others = [name for name in parameters if name != "policy"]
        if unknown := [name for name in others if not str(name).endswith("optimizer")]:
            raise FastRLError(f"a model has no parameters named {unknown[0]!r}, only 'policy'")
        if others:
            log.warning("set_parameters takes only the weights, and not %s", " or ".join(others))
        if exact_match and "policy" not in parameters:
            raise FastRLError("the parameters lack 'policy', which exact_match asks for")
        self.policy.load_state_dict(parameters.get("policy", {}), strict=exact_match)

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Writes a `.zip` without any pickle, which `load`, `fastrl.load` and the command open.

        Args:
            path: a path, to which `.zip` is added if it has no suffix, or a binary file.
            exclude: the names of attributes to leave out.
            include: `["replay_buffer"]` adds the replay buffer.
        """
        _files.save(self, path, list(exclude or ()), list(include or ()))

    @classmethod
    def load(
        cls: type[ModelT],
        path: Any,
        env: Any = None,
        device: Any = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> ModelT:
        """Opens what `save` or Stable-Baselines3 has written, and runs no code from the file.

        Args:
            path: a path, with or without `.zip`, or a binary file.
            env: the environment to train on.
            device: the device to train on.
            custom_objects, kwargs: these replace the stored arguments of the same names.
            print_system_info: prints the versions of fastrl and of its dependencies.
            force_reset: episodes always begin anew, so it must be true if there is an `env`.
        """
        if env is not None and not force_reset:
            raise FastRLError("force_reset=False is not supported: a file holds no episodes")
        if print_system_info:
            _files.print_versions()
        model = cls.__new__(cls)
        _files.load(model, path, device, {**(custom_objects or {}), **kwargs})
        if env is not None:
            model.set_env(env)
            if model.seed is not None and model._vec_env is not None:
                model._vec_env.seed(model.seed)
        return model
