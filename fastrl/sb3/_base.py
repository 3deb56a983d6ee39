"""A model's arguments and environment, and how they reach the agent under it."""

import inspect
import random
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from fastrl._config.changes import changeable, is_current
from fastrl._config.fields import COUNT, NATURAL, integer, optional, text
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._envs.factory import EnvFactory
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import resolve
from fastrl._envs.spaces import Space
from fastrl._models.predict import Predictor
from fastrl._training.agent import Agent, internals_of
from fastrl._training.agents import AGENTS
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError
from fastrl.sb3 import _arguments
from fastrl.sb3._bridge import Bridge
from fastrl.sb3._envs import (
    SingleEnv,
    as_vec_env,
    channels_first_space,
    find_vec_normalize,
    images_of,
)
from fastrl.sb3._extractors import ExtractorChoice
from fastrl.sb3._rebuilding import rebuild

_SEED = optional(integer(0, 2**32 - 1))
# A subclass's version of one of these would never be called.
_INNER_METHODS = (
    *("train", "collect_rollouts", "_setup_model", "_setup_learn", "_sample_action"),
    *("_store_transition", "_on_step", "_update_learning_rate", "_update_info_buffer"),
)
_FIXED_ATTRIBUTES = (
    *("policy", "policy_class", "policy_kwargs", "device", "n_envs", "use_sde"),
    *("exploration_schedule", "rollout_buffer", "rollout_buffer_class", "rollout_buffer_kwargs"),
    *("replay_buffer_class", "replay_buffer_kwargs", "actor", "critic", "q_net"),
)
_SCHEDULES = ("clip_range", "clip_range_vf")


def _direct_factory(env: Any) -> EnvFactory | None:
    """An id needs no `VecEnv`, and so may run natively, unless its images must be transposed."""
    if not isinstance(env, str):
        return None
    factory = choose_env_factory(env, {})
    return factory if factory.spaces[0] == channels_first_space(factory.spaces[0]) else None


class MissingAttribute(FastRLError, AttributeError):
    """`hasattr` is false for it."""


class ModelBase:
    """Each argument is also an attribute, and assigning to a hyperparameter changes the agent's."""

    _algo: ClassVar[str]
    _is_recurrent: ClassVar[bool] = False
    _is_maskable: ClassVar[bool] = False

    agent: Agent
    """The fastrl agent that does the learning."""
    observation_space: Space
    action_space: Space
    policy_kwargs: dict[str, Any]
    learning_rate: Any
    tensorboard_log: Any
    verbose: int
    seed: int | None
    _vec_env: Any
    _policy_kind: str
    _noise_to_call: Any = None

    def _setup(self, variables: Mapping[str, Any]) -> None:
        """Takes the `locals()` of a constructor."""
        arguments = {name: variables[name] for name in self._defaults()}
        kind = _arguments.policy_kind(arguments.pop("policy"), is_recurrent=self._is_recurrent)
        env = resolve(arguments.pop("env"), {})
        if not arguments.pop("_init_setup_model"):
            raise FastRLError("_init_setup_model=False is not supported")
        options = _arguments.as_table("policy_kwargs", arguments["policy_kwargs"])
        self._set_attributes(arguments | {"policy_kwargs": options}, kind)

        if (factory := _direct_factory(env)) is not None:
            spaces = factory.spaces
        else:
            self._vec_env = vec_env = as_vec_env(env, self.verbose)
            spaces = vec_env.observation_space, vec_env.action_space
            env = Bridge(spaces, vec_env.num_envs, vec_env)
        _arguments.require_fitting_policy(kind, options, spaces[0])
        self.observation_space, self.action_space = spaces
        self.set_random_seed(self.seed)

        extractor, n_envs = ExtractorChoice.of(kind, options), getattr(env, "fixed_count", 1)
        settings = _arguments.translate(
            self._algo, arguments, extractor, n_envs, is_recurrent=self._is_recurrent
        )
        # Like Stable-Baselines3's, a model without a seed draws from torch's global generator.
        settings["seed"] = int(torch.randint(2**31, ())) if self.seed is None else self.seed
        is_orthogonal = settings.get("ortho_init", ALGORITHM_SETTINGS[self._algo].ortho_init)
        encoder = extractor.make(spaces[0], orthogonal=is_orthogonal)
        settings["cnn"] = extractor.is_builtin_cnn(spaces[0]) if encoder is None else None
        settings |= {"use_masks": self._is_maskable, "atari_preprocessing": False}
        settings |= self._settings_for_env(self._vec_env)
        self._take_agent(AGENTS[self._algo](env, encoder=encoder, **settings))

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        """The constructor's arguments. A user's subclass may have a constructor of its own."""
        own = next(base for base in cls.__mro__ if base.__module__.startswith("fastrl."))
        return {name: p.default for name, p in inspect.signature(own).parameters.items()}

    def _set_attributes(self, arguments: Mapping[str, Any], kind: str) -> None:
        for name in _INNER_METHODS:
            if hasattr(type(self), name):
                raise FastRLError(
                    f"{type(self).__name__}.{name} would never be called, since fastrl's agent does"
                    " the learning. fastrl's own agents take a loss function and modules of yours"
                )
        own = vars(self)
        own.update(arguments, _policy_kind=kind, _vec_env=None, _policy=None)
        own["seed"] = _SEED.parse("seed", own["seed"])
        own["verbose"] = NATURAL.parse("verbose", int(own["verbose"] or 0))
        optional(text("DIR")).parse("tensorboard_log", own["tensorboard_log"] or None)
        size = COUNT.parse("stats_window_size", own.pop("stats_window_size", 100))
        for name in set(_SCHEDULES) & set(arguments):
            own[name] = _arguments.as_schedule(arguments[name])
        own["lr_schedule"] = _arguments.as_schedule(self.learning_rate)
        self.ep_info_buffer: deque[Any] = deque(maxlen=size)
        self.ep_success_buffer: deque[Any] = deque(maxlen=size)
        self.num_timesteps = self._total_timesteps = self._num_timesteps_at_start = 0
        self._n_updates = self._episode_num = 0
        self.start_time = time.time_ns()
        self._logger: Any = None
        self._has_custom_logger = False
        self._lost: list[str] = []
        """The arguments that a file could not hold, and that training needs."""

    def _take_agent(self, agent: Agent) -> None:
        self.observation_space, self.action_space = agent.observation_space, agent.action_space
        self._images = images_of(self.observation_space)
        self.device = torch.device(agent.backend["device"])
        self.n_envs: int = agent.settings["n_envs"]
        self.agent = agent
        self._follow_action_noise()

    @property
    def _internals(self) -> AgentInternals:
        return internals_of(self.agent)

    @property
    def _bridge(self) -> Bridge | None:
        factory = self._internals.env_factory
        return factory if isinstance(factory, Bridge) else None

    def _settings_for_env(self, vec_env: Any) -> dict[str, Any]:
        """The settings that an agent needs in order to train on `vec_env`, or on an id if None."""
        return {"n_envs": 1 if vec_env is None else vec_env.num_envs}

    def _follow_action_noise(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if isinstance(getattr(type(self), name, None), property):
            return object.__getattribute__(self, name)  # It raises the property's own error.
        raise MissingAttribute(
            f"fastrl.sb3's {type(self).__name__} has no attribute {name!r}. model.agent is the"
            " fastrl agent under it"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if "agent" in vars(self):
            if name in _FIXED_ATTRIBUTES:
                raise FastRLError(f"{name} cannot be replaced once a model has been made")
            setting = "learning_rate" if name == "lr_schedule" else name
            is_setting = setting in self.agent.settings and setting != "seed"
            if is_setting and setting in self._defaults():
                self._change_settings(self._settings_for(setting, value))
                if setting == "learning_rate":
                    vars(self)["lr_schedule"] = _arguments.as_schedule(value)
                if name in _SCHEDULES:
                    value = _arguments.as_schedule(value)
        super().__setattr__(name, value)

    def _settings_for(self, name: str, value: Any) -> dict[str, Any]:
        return {name: _arguments.as_setting(name, value)}

    def _change_settings(self, settings: Mapping[str, Any]) -> None:
        internals = self._internals
        given = parse_for(self._algo, settings)
        new = [name for name, v in given.items() if not is_current(internals.settings, name, v)]
        if internals.trainer.is_running or set(new) <= set(changeable(internals.settings)):
            self.agent.update_settings(**settings)
        else:
            self._rebuild(internals.require_env_factory(), settings)

    def _rebuild(self, env_factory: Any, changes: Mapping[str, Any], **options: bool) -> None:
        if self._internals.trainer.is_running:
            raise FastRLError(f"{', '.join(changes) or 'this'} cannot change during learn")
        rebuild(self.agent, env_factory, changes, **options)
        vars(self).update(_policy=None, n_envs=self.agent.settings["n_envs"])

    def _setup_lr_schedule(self) -> None:
        """Scripts call this after assigning to `learning_rate`, which has taken effect already."""

    @property
    def env(self) -> Any:
        return self.get_env()

    @env.setter
    def env(self, env: Any) -> None:
        self.set_env(env)

    def get_env(self) -> Any:
        """Returns the `VecEnv`, or None for a model that was loaded without one."""
        internals = self._internals
        if self._vec_env is None and self._bridge is None:
            self._vec_env = as_vec_env(internals.env_source, 0)
            if self.seed is not None:
                self._vec_env.seed(self.seed)
        elif isinstance(self._vec_env, SingleEnv) and not internals.trainer.is_running:
            self._vec_env = as_vec_env(self._vec_env, 0)
        return self._vec_env

    def get_vec_normalize_env(self) -> Any:
        """Returns the `VecNormalize` among the environment's wrappers, or None."""
        return find_vec_normalize(self._vec_env)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Replaces the environment by one with the same spaces."""
        if self._internals.trainer.is_running:
            raise FastRLError("set_env cannot be called during learn, but only between calls of it")
        env, codec = resolve(env, {}), self._internals.policy.layout.codec
        if (factory := _direct_factory(env)) is not None:
            codec.require_spaces(env, factory.spaces)
            self._rebuild(factory, self._settings_for_env(None))
            self._vec_env, self._internals.env_source = None, env
            return
        vec_env = as_vec_env(env, self.verbose)
        codec.require_spaces("the environment", (vec_env.observation_space, vec_env.action_space))
        self._settings_for_env(vec_env)  # It may refuse the environment, before anything changes.
        last = None if force_reset or vec_env.num_envs != self.n_envs else self._last_obs
        self._vec_env = vec_env
        self._connect().last_observations = last

    def _connect(self) -> Bridge:
        """Makes the agent train on `self._vec_env`."""
        vec_env, bridge, settings = self._vec_env, self._bridge, self._internals.settings
        wanted = parse_for(self._algo, self._settings_for_env(vec_env))
        if bridge is None or not all(is_current(settings, *pair) for pair in wanted.items()):
            last = self._last_obs if bridge and bridge.instance is vec_env else None
            bridge = Bridge(self._internals.spaces, vec_env.num_envs, vec_env)
            bridge.last_observations = last
            self._rebuild(bridge, wanted)
        elif bridge.instance is not vec_env:
            bridge.instance, bridge.last_observations = vec_env, None
            self._internals.trainer.restart_episodes()
        return bridge

    @property
    def _last_obs(self) -> Any:
        return None if self._bridge is None else self._bridge.last_observations

    @_last_obs.setter
    def _last_obs(self, observations: Any) -> None:
        if self._bridge is not None:
            self._bridge.last_observations = observations
        self._internals.trainer.restart_episodes()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seeds Python, NumPy, torch, the action space and the environments."""
        if (seed := _SEED.parse("seed", seed)) is None:
            return
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        self.action_space.seed(seed)
        if self._vec_env is not None:
            self._vec_env.seed(seed)
        if "agent" in vars(self):
            self._rebuild(self._internals.require_env_factory(), {"seed": seed})
            self._internals.predictor = Predictor(self._internals.policy, seed)
