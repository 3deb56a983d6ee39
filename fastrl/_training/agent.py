"""What every agent offers, whatever its algorithm."""

import json
import os
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from fastrl._algos.base import Algorithm
from fastrl._buffers.rollout import require_tensors
from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    NATURAL,
    optional,
    plain_settings,
    require_functions,
)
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
from fastrl._models.policy import Policy, workload_of
from fastrl._models.predict import Predictor
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.format import Snapshot, cpu_copies, restore
from fastrl._training.infer_task import infer_task_spec
from fastrl._training.preset_choice import PresetChoice, choose_preset
from fastrl._training.trainer import Trainer
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.files import write_atomically
from fastrl._version import __version__

AgentT = TypeVar("AgentT", bound="Agent")


def _budget(timesteps: Any, episodes: Any) -> Budget:
    episodes = optional(COUNT).parse("total_episodes", episodes)
    kind = COUNT if episodes is None else optional(COUNT)
    return Budget(kind.parse("total_timesteps", timesteps), episodes)


class Agent:
    _name: ClassVar[str]
    _algorithm_type: ClassVar[Callable[..., Algorithm]]
    _trainer_type: ClassVar[Callable[..., Trainer]]
    _policy_type: ClassVar[type[Policy]] = Policy
    _preset = PresetChoice(NO_PRESET, is_for_gpu=False)
    """A loaded agent has none."""

    def __init__(
        self,
        env: Any,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        comm = world()
        comm.join()  # First, so that what is wrong on every rank is said by one.
        given = parse_for(self._name, settings)
        custom = CustomModules(encoder, actor, critic)
        env = resolve(env, given)
        self._preset = choose_preset(self._name, env, given, comm.size)
        values = {**parse_for(self._name, self._preset.preset.settings), **given}
        env_factory = choose_env_factory(env, values)
        values |= env_factory.count_setting(given.get("n_envs"))
        task_spec = infer_task_spec(
            env_factory, ALGORITHM_SETTINGS[self._name](**values), custom, comm.rank
        )
        self._assemble(env_factory.spaces, task_spec, custom, values, env_factory.gpu)
        self._warn_of_unused(given, custom)
        self._env_factory: EnvFactory | None = env_factory
        self._env_id = env_factory.id
        with self._backend.on_device():
            self._trainer.open(env_factory)

    def _assemble(
        self,
        spaces: tuple[Space, Space],
        task_spec: TaskSpec,
        custom: CustomModules,
        values: Mapping[str, Any],
        envs_gpu: str | None,
    ) -> None:
        self._settings = ALGORITHM_SETTINGS[self._name](**values)
        self._own_modules = list(custom.present())
        workload = workload_of(spaces, self._settings, task_spec)._replace(
            own_modules=tuple(self._own_modules), envs_gpu=envs_gpu
        )
        self._backend = choose_backend(self._settings, workload)
        kind, settings, backend = type(self), self._settings, self._backend
        with backend.on_device():
            self._policy = kind._policy_type(spaces, custom, settings, backend, task_spec)
            algorithm = kind._algorithm_type(self._policy, settings)
            self._trainer = kind._trainer_type(self._policy, algorithm, settings, backend)
        self._predictor = Predictor(self._policy, self._settings.seed)

    def _warn_of_unused(self, given: Mapping[str, Any], custom: CustomModules) -> None:
        reasons = self._settings.unused(continuous=self._policy.distribution.gaussian)
        if not self._policy.task_spec.self_play:
            of_the_pool = ("pool_size", "promotion_games", "promotion_score")
            reasons |= dict.fromkeys(of_the_pool, "there is no self_play")
        if not self._policy.obs_groups.scalers:
            reasons["normalize_obs"] = "there are only images, which are not normalised"
        if custom.critic is not None:
            reasons["critic_net_arch"] = "the critic is your own module"
        if custom.actor is not None and (custom.critic is not None or self._policy.critic is None):
            reasons |= dict.fromkeys(
                ("net_arch", "activation", "ortho_init"), "the networks are your own modules"
            )
        for name, reason in reasons.items():
            if name in given and given[name] != getattr(type(self._settings), name):
                log.warning("%s has no effect, since %s", name, reason)

    @property
    def observation_space(self) -> Space:
        return self._policy.observations.space

    @property
    def action_space(self) -> Space:
        return self._policy.actions.space

    @property
    def backend(self) -> Mapping[str, Any]:
        """Where and how the agent trains, as in a run's `summary.json`.

        The keys are `device`, `env_backend`, `net_backend`, `collector`, `update` and `fallbacks`.
        `collector` and `update` are each "fused" (compiled from end to end) or "python", and
        `fallbacks` has a sentence for each setting that rules out a faster path. A loaded agent has
        None for `env_backend` and `collector` until it has an environment.
        """
        return MappingProxyType(self._trainer.describe_backend(self._env_factory))

    @property
    def num_timesteps(self) -> int:
        """The environment steps collected so far, by all ranks."""
        return self._trainer.experience.timesteps

    def learn(
        self: AgentT,
        total_timesteps: float | None = None,
        callback: Any = None,
        *,
        total_episodes: float | None = None,
    ) -> AgentT:
        """Trains for that many more steps or episodes, in whole rollouts. Returns the agent.

        `callback` is a `fastrl.Callback`, a function of (run, report), or a list of those.
        """
        for _ in self._run(_budget(total_timesteps, total_episodes), callback):
            pass
        return self

    def iterate(
        self,
        total_timesteps: float | None = None,
        callback: Any = None,
        *,
        total_episodes: float | None = None,
    ) -> Generator[Report, None, None]:
        """`learn` as a generator, which yields a dict of metrics after each update."""
        return self._run(_budget(total_timesteps, total_episodes), callback, iterated=True)

    def _run(
        self, budget: Budget, callback: Any, *, iterated: bool = False
    ) -> Generator[Report, None, None]:
        require_functions(self._settings)
        if not self.num_timesteps and not self._settings.budget.is_set:
            self._preset.warn_if_too_short(budget.timesteps)
        env_factory, hooks = self._get_env_factory(), Hooks(self, callback)
        return self._trainer.run(env_factory, budget, hooks, iterated=iterated)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """(action, state) for one observation, or (actions, state) for a batch.

        Actions are NumPy values in the action space. The state is None unless the policy has a
        memory. Then pass it to the next call, and flag new episodes in `episode_start`.
        `action_masks` are the environment's, unless they are in the observation.
        """
        return self._predictor.predict(
            observation, state, episode_start, deterministic, action_masks
        )

    def value(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        privileged_state: Any = None,
    ) -> Any:
        """The critic's estimate in the environment's reward units: a NumPy scalar, or an array.

        For vector rewards, it has a last axis of their components. A central critic needs the
        `privileged_state`, unless that is in the observation.
        """
        return self._predictor.value(observation, state, episode_start, privileged_state)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the weights and the normalisers' statistics, on the CPU."""
        return cpu_copies(self._policy.tensors())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Takes a like agent's `state_dict`. The optimiser and the counters stay as they are."""
        require_tensors(state_dict)
        restore(self._policy.tensors(), state_dict, "state_dict")
        self._take_new_weights()

    def _take_new_weights(self) -> None:
        self._policy.refresh()
        self._trainer.algorithm.forget_weights()

    def save(self, path: str | os.PathLike[str], *, replay: bool | None = None) -> None:
        """Writes all that `fastrl.load` needs to act or to train on, atomically.

        `replay` says whether that includes a replay buffer. None goes by `save_replay`.
        """
        wanted = optional(BOOLEAN).parse("replay", replay)
        if (buffers := self._trainer.state.replay.frozen(wanted=wanted)) is None:
            log.warning(
                "the replay buffers are left out: only rank 0 has them all, once learn has ended"
            )
        write_atomically(Path(path), self._snapshot().with_tensors((buffers or dict)()).to_bytes())

    def _snapshot(self) -> Snapshot:
        """A run takes several a second, so what cannot change is worked out once."""
        counters = {**self._trainer.state.counters(), "predictions": self._predictor.samples}
        record = {**self._fixed_record, "counters": counters}
        record["env"] = self._env_id if self._kwargs_are_json else None
        # A caller's module may replace its buffers.
        tensors = self._trainer.tensors() if self._own_modules else self._fixed_tensors
        return Snapshot(record, cpu_copies(tensors | self._trainer.state.own_tensors()))

    @cached_property
    def _kwargs_are_json(self) -> bool:
        try:
            json.dumps(self._settings.env_kwargs)
        except (TypeError, ValueError):
            log.warning("env_kwargs are not JSON values, so its files will need env= to train")
            return False
        return True

    @cached_property
    def _fixed_record(self) -> dict[str, Any]:
        settings = plain_settings(self._settings)
        return {
            "version": __version__,
            "algo": self._name,
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "traits": self._policy.task_spec.to_json(),
            "own_modules": self._own_modules,
            "settings": settings if self._kwargs_are_json else {**settings, "env_kwargs": {}},
        }

    @cached_property
    def _fixed_tensors(self) -> dict[str, Tensor]:
        return self._trainer.tensors()

    def close(self) -> None:
        """Closes the environments that the agent made. Training again makes new ones."""
        self._trainer.close()

    def _restore(self, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `save`, for an agent that is assembled from the same record."""
        tensors = dict(tensors)
        same_seed = self._settings.seed == record["settings"]["seed"]  # Seeds share no stream.
        self._trainer.state.restore(record["counters"], tensors, episodes=same_seed)
        restore(self._trainer.tensors(), tensors)
        self._policy.refresh()
        self._predictor.samples = NATURAL.parse("predictions", record["counters"]["predictions"])
        self._env_factory = None
        self._env_id = None if record["env"] is None else str(record["env"])

    def _attach(self, env_factory: EnvFactory) -> EnvFactory:
        self._policy.step_codec.require_spaces(env_factory.name, env_factory.spaces)
        self._env_factory, self._env_id = env_factory, env_factory.id
        return env_factory

    def _get_env_factory(self) -> EnvFactory:
        """A loaded agent makes its recorded environment here, when it first needs one."""
        if self._env_factory is not None:
            return self._env_factory
        if self._env_id is None:
            raise FastRLError("the checkpoint names no environment id: pass env= to fastrl.load")
        if self._settings.env_backend != "envpool":
            require_registered(self._env_id)
        return self._attach(choose_env_factory(self._env_id, vars(self._settings)))


def require_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise FastRLError(f"agent must be a fastrl agent, not {type(agent).__name__}")
