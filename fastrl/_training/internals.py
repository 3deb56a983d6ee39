"""An agent as the rest of the package sees it.

`Agent` offers users a few stable names. Runs, evaluation, export and the command line need more,
and get it from `internals_of(agent)`. Nothing here is public.
"""

import json
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._config.fields import plain_settings, require_functions
from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._config.schedules import Budget
from fastrl._distributed.world import world
from fastrl._envs.factory import EnvFactory
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import require_registered, resolve
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.serialization import space_to_json
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.backend import choose_backend
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.predict import Predictor
from fastrl._models.preprocessing import workload_of
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.format import Snapshot, cpu_copies
from fastrl._training.checkpoint.state import split_stored, without_episodes
from fastrl._training.infer_task import infer_task_spec
from fastrl._training.preset_choice import PresetChoice, choose_preset
from fastrl._training.trainer import Trainer
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.state_dict import StateDict, require_matching
from fastrl._version import __version__


class AgentSpec(NamedTuple):
    algo: str
    """The name that `--algo` and checkpoints use. It picks the class of the settings."""
    algorithm_class: type[Algorithm]
    trainer_class: Callable[..., Trainer]


class AgentInternals:
    def __init__(
        self,
        spec: AgentSpec,
        spaces: tuple[Space, Space],
        task_spec: TaskSpec,
        custom: CustomModules,
        values: Mapping[str, Any],
        env_factory: EnvFactory | None,
    ) -> None:
        """Builds the networks and the algorithm for the settings `values`. It opens nothing."""
        self.algo, self.spaces = spec.algo, spaces
        self.settings = settings = ALGORITHM_SETTINGS[spec.algo](**values)
        self.env_factory = env_factory
        """A loaded agent has none until it is given an environment, or needs its recorded one."""
        self.env_id = env_factory.id if env_factory else None
        self._custom_modules = list(custom.present())
        self._preset = PresetChoice(NO_PRESET, is_for_gpu=False)

        workload = workload_of(spaces, settings, task_spec)._replace(
            custom_modules=tuple(self._custom_modules),
            envs_gpu=env_factory.gpu if env_factory else None,
        )
        self.backend = backend = choose_backend(settings, workload)
        with backend.on_device():
            self.policy = spec.algorithm_class.policy_class(
                workload.layout, custom, settings, backend
            )
            algorithm = spec.algorithm_class(self.policy, settings, backend)
            self.trainer = spec.trainer_class(self.policy, algorithm, settings, backend)
        self.predictor = Predictor(self.policy, settings.seed)

    @classmethod
    def for_env(
        cls, spec: AgentSpec, env: Any, custom: CustomModules, settings: Mapping[str, Any]
    ) -> "AgentInternals":
        """Makes a new agent for `env`, with the user's `settings` over the environment's preset."""
        comm = world()
        comm.join()  # This comes first, so that only one rank reports an error that all have.
        given = parse_for(spec.algo, settings)
        env = resolve(env, given)
        preset = choose_preset(spec.algo, env, given, comm.size)
        values = {**parse_for(spec.algo, preset.preset.settings), **given}
        env_factory = choose_env_factory(env, values)
        values |= env_factory.count_setting(given.get("n_envs"))
        task_spec = infer_task_spec(
            env_factory, ALGORITHM_SETTINGS[spec.algo](**values), custom, comm.rank
        )
        agent = cls(spec, env_factory.spaces, task_spec, custom, values, env_factory)
        agent._preset = preset
        preset.warn_of_filled_in(spec.algo, given)
        agent._warn_of_unused(given, custom)
        with agent.backend.on_device():
            agent.trainer.open(env_factory)
        return agent

    def _warn_of_unused(self, given: Mapping[str, Any], custom: CustomModules) -> None:
        policy = self.policy
        reasons = self.settings.unused(continuous=policy.distribution.gaussian)
        if not policy.task_spec.self_play:
            of_the_pool = ("pool_size", "promotion_games", "promotion_score")
            reasons |= dict.fromkeys(of_the_pool, "there is no self_play")
        if not policy.preprocessor.obs_groups.scalers:
            reasons["normalize_obs"] = "there are only images, which are not normalised"
        if custom.critic is not None:
            reasons["critic_net_arch"] = "the critic is your own module"
        if custom.actor is not None and (custom.critic is not None or policy.critic is None):
            reasons |= dict.fromkeys(
                ("net_arch", "activation", "ortho_init"), "the networks are your own modules"
            )
        for name, reason in reasons.items():
            if name in given and given[name] != getattr(type(self.settings), name):
                log.warning("%s has no effect, since %s", name, reason)

    def require_env_factory(self) -> EnvFactory:
        """A loaded agent looks up its recorded environment here, when it first needs one."""
        if self.env_factory is None:
            if self.env_id is None:
                raise FastRLError(
                    "the checkpoint names no environment id: pass env= to fastrl.load"
                )
            if self.settings.env_backend != "envpool":
                require_registered(self.env_id)
            env_factory = choose_env_factory(self.env_id, vars(self.settings))
            self.policy.layout.codec.require_spaces(env_factory.name, env_factory.spaces)
            self.env_factory, self.env_id = env_factory, env_factory.id
        return self.env_factory

    def run(
        self, budget: Budget, hooks: Hooks, *, iterated: bool = False
    ) -> Generator[Report, None, None]:
        """Trains for `budget`. `iterated` says that the reports go to a loop of the user's."""
        require_functions(self.settings)
        if not self.trainer.counters.timesteps and not self.settings.budget.is_set:
            self._preset.warn_if_too_short(budget.timesteps)
        return self.trainer.run(self.require_env_factory(), budget, hooks, iterated=iterated)

    def load_weights(self, weights: Mapping[str, Tensor], origin: str = "file") -> None:
        """Replaces the policy's weights and normalisers. `origin` is what errors call them."""
        require_matching(self.policy.state_dict().shared, weights, origin)
        self.policy.load_state_dict(StateDict(shared=dict(weights)))
        self.trainer.algorithm.on_weights_replaced()

    def snapshot(self) -> Snapshot:
        """A copy of everything that a checkpoint holds, except the replay buffers."""
        state = self.trainer.state.state_dict() | self.predictor.state_dict()
        record = {**self._description, "counters": state.counters}
        record["env"] = self.env_id if self._env_kwargs_are_json else None
        return Snapshot(record, cpu_copies(state.shared | state.per_rank))

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`, for an agent that has been built from the same record."""
        record, tensors = snapshot
        state = split_stored(tensors, record["counters"])
        if self.settings.seed != record["settings"]["seed"]:
            state = without_episodes(state)  # Runs with different seeds must share no episodes.
        self.trainer.state.load_state_dict(state)
        self.predictor.load_state_dict(state)
        if self.env_factory is None:
            self.env_id = None if record["env"] is None else str(record["env"])

    @cached_property
    def _env_kwargs_are_json(self) -> bool:
        try:
            json.dumps(self.settings.env_kwargs)
        except (TypeError, ValueError):
            log.warning("env_kwargs are not JSON values, so its files will need env= to train")
            return False
        return True

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The part of a record that never changes. A run takes several snapshots a second."""
        settings = plain_settings(self.settings)
        return {
            "version": __version__,
            "algo": self.algo,
            "observation_space": space_to_json(self.spaces[0]),
            "action_space": space_to_json(self.spaces[1]),
            "traits": self.policy.task_spec.to_json(),
            "own_modules": self._custom_modules,
            "settings": settings if self._env_kwargs_are_json else {**settings, "env_kwargs": {}},
        }
