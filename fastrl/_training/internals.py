"""An agent as the rest of the package sees it.

`Agent` offers users a few stable names. Runs, evaluation, export and the command line need more,
and get it from `internals_of(agent)`. Nothing here is public.
"""

import contextlib
import dataclasses
import json
import reprlib
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._config.changes import BUDGET, changeable, checked_changes, is_current
from fastrl._config.fields import plain_settings, require_functions
from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._config.schedules import Budget
from fastrl._config.sde import implied_by_sde
from fastrl._distributed.world import world
from fastrl._envs.factory import EnvFactory
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.gym.atari import implied_settings, settle_preprocessing
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import require_registered, resolve
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.serialization import space_to_json
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.wrappers import import_wrappers
from fastrl._models.backend import choose_backend
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.predict import Predictor
from fastrl._models.preprocessing import workload_of
from fastrl._training.agent_replay import AgentReplayBuffer
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.format import Snapshot, cpu_copies
from fastrl._training.checkpoint.state import split_stored, without_episodes
from fastrl._training.infer_task import group_settings, infer_task_spec
from fastrl._training.off_policy import OffPolicyTrainer
from fastrl._training.preset_choice import PresetChoice, choose_preset
from fastrl._training.trainer import Trainer
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.state_dict import StateDict, require_matching
from fastrl._version import __version__


class AgentSpec(NamedTuple):
    algo: str
    """The name that `--algo` and checkpoints use. It picks the class of the settings."""
    algorithm_class: type[Algorithm]
    trainer_class: Callable[..., Trainer]


class NoReplayBuffer(FastRLError, AttributeError):
    """`hasattr(agent, "replay_buffer")` is false for an on-policy agent."""


def changes_in_json(value: Any) -> bool:
    """Whether JSON gives `value` back with another type in it, as it gives a list for a tuple."""
    if type(value) is dict:
        return any(type(key) is not str or changes_in_json(item) for key, item in value.items())
    if type(value) is list:
        return any(changes_in_json(item) for item in value)
    return value is not None and type(value) not in (bool, int, float, str)


def parse_given(algo: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Parses settings that come from the user, and so may name wrappers to import."""
    given = parse_for(algo, settings)
    if "env_wrapper" in given:
        given["env_wrapper"] = import_wrappers(given["env_wrapper"])
    return given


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
        self.env_source: Any = None
        """What the user passed as `env`. A copy of the agent makes its environments from this."""
        self.custom_modules = custom
        self._assigned_settings: set[str] = set()
        self._preset = PresetChoice(NO_PRESET, is_for_gpu=False)

        workload = workload_of(spaces, settings, task_spec)._replace(
            custom_modules=tuple(custom.present()),
            custom_weights=custom.count_native_weights(),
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
        given = parse_given(spec.algo, settings)
        env = resolve(env, given)
        given = settle_preprocessing(env, given, has_modules=bool(custom.present()))
        preset = choose_preset(spec.algo, env, given, comm.size)
        implied = implied_settings(given) | implied_by_sde(spec.algo, given)
        values = implied | parse_for(spec.algo, preset.preset.settings) | given
        generators = GlobalGenerators(values.get("seed", 0), comm.rank)
        with generators.swapped_in():
            env_factory = choose_env_factory(env, values)
            values |= env_factory.count_setting(given.get("n_envs"))
            values |= group_settings(env_factory, ALGORITHM_SETTINGS[spec.algo], values)
            task_spec = infer_task_spec(
                env_factory, ALGORITHM_SETTINGS[spec.algo](**values), custom, comm.rank
            )
        agent = cls(spec, env_factory.spaces, task_spec, custom, values, env_factory)
        agent._preset, agent.env_source = preset, env
        preset.warn_of_filled_in(spec.algo, given)
        agent._warn_of_unused(given, custom)
        agent.trainer.generators = generators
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
                ("net_arch", "activation", "ortho_init", "layer_norm", "residual_blocks"),
                "the networks are your own modules",
            )
        for name, reason in reasons.items():
            if name in given and given[name] != getattr(type(self.settings), name):
                log.warning("%s has no effect, since %s", name, reason)

    def warn_if_setting(self, name: str, value: Any) -> None:
        """For `agent.name = value`. A subclass may well keep a setting's value under its name."""
        # Stable-Baselines3's users change the rate through lr_schedule.
        setting = "learning_rate" if name == "lr_schedule" else name
        names = (field.name for field in dataclasses.fields(self.settings))
        if setting in self._assigned_settings or setting not in names:
            return
        with contextlib.suppress(FastRLError):
            if is_current(self.settings, setting, parse_for(self.algo, {setting: value})[setting]):
                return
        self._assigned_settings.add(setting)
        remedy = f"save the agent, and go on with fastrl.load(path, {setting}=...)"
        if setting in changeable(self.settings):
            remedy = f"call agent.update_settings({setting}=...)"
        log.warning(f"assigning to agent.{name} has no effect: {remedy}")

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        changes = checked_changes(self.settings, parse_given(self.algo, settings))
        if self.trainer.is_running and (names := [name for name in changes if name in BUDGET]):
            raise FastRLError(f"{names[0]} cannot change while the agent is training")
        self.trainer.change_settings(changes)
        self._warn_of_unused(changes, self.custom_modules)

    @cached_property
    def replay_buffer(self) -> AgentReplayBuffer:
        if not isinstance(self.trainer, OffPolicyTrainer):
            raise NoReplayBuffer(f"{self.algo} is on-policy, so it has no replay buffer")
        env_factory = self.require_env_factory() if self.backend.gpu else self.env_factory
        return AgentReplayBuffer(self.trainer, self.policy, env_factory, self.settings.seed)

    def require_env_factory(self) -> EnvFactory:
        """A loaded agent looks up its recorded environment here, when it first needs one."""
        if self.env_factory is None:
            if self.env_id is None:
                raise FastRLError(
                    "the checkpoint names no environment id: pass env= to fastrl.load"
                )
            if self.settings.env_backend != "envpool":
                require_registered(self.env_id)
            # This skips `resolve`, which would import the module that a `module:` prefix names.
            with GlobalGenerators(self.settings.seed, "loading").swapped_in():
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
        counters, tensors = self.state_copy()
        record = {**self._description, "counters": counters}
        if changed := self.trainer.changed_settings:
            now = plain_settings(self.settings)
            record["settings"] = record["settings"] | {name: now[name] for name in changed}
        record["env"] = self.env_id if self._env_kwargs_are_json else None
        return Snapshot(record, tensors)

    def state_copy(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The counters and the tensors of a snapshot."""
        state = self.trainer.state.state_dict() | self.predictor.state_dict()
        return state.counters, cpu_copies(state.shared | state.per_rank)

    def replay_tensors(self, *, wanted: bool | None) -> dict[str, ChunkedTensor]:
        """The replay buffers under their stored names. None follows the setting `save_replay`."""
        buffers = self.trainer.state.replay.snapshot(wanted=wanted)
        if buffers is None:
            log.warning(
                "the replay buffers are left out: only rank 0 has them all, once learn has ended"
            )
            return {}
        return buffers()

    def load_state(
        self, counters: Mapping[str, Any], tensors: Mapping[str, Tensor], *, episodes: bool = True
    ) -> None:
        """The inverse of `state_copy`. Without `episodes`, those in progress are dropped."""
        state = split_stored(tensors, counters)
        if not episodes:
            state = without_episodes(state)
        self.trainer.state.load_state_dict(state)
        self.predictor.load_state_dict(state)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """The inverse of `snapshot`, for an agent that has been built from the same record."""
        record, tensors = snapshot
        # Runs with different seeds must share no episodes.
        is_same_seed = self.settings.seed == record["settings"]["seed"]
        self.load_state(record["counters"], tensors, episodes=is_same_seed)
        if self.env_factory is None:
            self.env_id = None if record["env"] is None else str(record["env"])

    @cached_property
    def _env_kwargs_are_json(self) -> bool:
        """This warns, once, of any that a checkpoint cannot give back as they are."""
        kwargs = self.settings.env_kwargs
        try:
            stored = json.loads(json.dumps(kwargs))
        except (TypeError, ValueError):
            log.warning("env_kwargs are not JSON values, so its files will need env= to train")
            return False
        changes = [
            f"{name}={reprlib.repr(value)} becomes {reprlib.repr(stored[name])}"
            for name, value in kwargs.items()
            if changes_in_json(value)
        ]
        if changes:
            log.warning(
                "a checkpoint stores env_kwargs as JSON, which changes their types: %s. If the"
                " environment needs the original types, pass env_kwargs= to fastrl.load",
                ", ".join(changes),
            )
        return True

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The part of a record that seldom changes. A run takes several snapshots a second."""
        settings = plain_settings(self.settings)
        return {
            "version": __version__,
            "algo": self.algo,
            "observation_space": space_to_json(self.spaces[0]),
            "action_space": space_to_json(self.spaces[1]),
            "traits": self.policy.task_spec.to_json(),
            "own_modules": list(self.custom_modules.present()),
            "settings": settings if self._env_kwargs_are_json else {**settings, "env_kwargs": {}},
        }
