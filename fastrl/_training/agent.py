"""The public methods that every agent has, whatever its algorithm."""

import os
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from fastrl._buffers.replay import ReplayBuffer
from fastrl._buffers.rollout import require_tensors
from fastrl._config.changes import python_values
from fastrl._config.fields import BOOLEAN, COUNT, optional
from fastrl._config.schedules import Budget
from fastrl._envs.spaces import Space
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training import copying
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.format import cpu_copies
from fastrl._training.internals import AgentInternals, AgentSpec
from fastrl._training.runs.progress import Display
from fastrl._training.sb3_calls import refusing_sb3_arguments
from fastrl._training.torch_policy import TorchPolicy
from fastrl._utils.errors import FastRLError
from fastrl._utils.notebook import notebook_shell

AgentT = TypeVar("AgentT", bound="Agent")

_OPTIONAL_COUNT = optional(COUNT)


def _budget(timesteps: Any, episodes: Any) -> Budget:
    episodes = _OPTIONAL_COUNT.parse("total_episodes", episodes)
    field_type = COUNT if episodes is None else _OPTIONAL_COUNT
    return Budget(field_type.parse("total_timesteps", timesteps), episodes)


def _show_progress(
    reports: Generator[Report, None, None], budget: Budget, agent: AgentInternals
) -> None:
    """Trains, and shows how far this call has got."""
    (unit, total), comm = budget.shown, agent.backend.comm
    start = getattr(agent.trainer.counters, unit)
    progress = Display(comm, quiet=False).progress(unit, 0, total)
    with closing(reports), comm.together(), progress as show:
        for report in reports:
            show(report | {unit: report[unit] - start})


class _UnlessAssigned(property):
    """A read-only property that gives way to a subclass's own attribute of the same name.

    Release 0.1 had no property of that name, so a subclass written for it may assign one.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        if agent is not None and self._name in vars(agent):
            return vars(agent)[self._name]
        return super().__get__(agent, owner)

    def __set__(self, agent: Any, value: Any) -> None:
        if type(agent).__module__.startswith("fastrl."):
            raise AttributeError(f"agent.{self._name} is read-only")
        vars(agent)[self._name] = value


class Agent:
    """Every algorithm's class takes these arguments, and has these methods.

    Args:
        env: a Gymnasium id (or `module:Id`), a function that returns a `gymnasium.Env`, one `Env`,
            a `gymnasium.vector.VectorEnv` or a batched simulator; a subclass of
            `fastrl.envs.CompiledEnv`; or a PettingZoo id, function or environment.
        encoder, actor, critic: your own `torch.nn.Module`s in place of the built-in networks. They
            are trained in place.
        settings: those that `fastrl train --algo NAME --help` lists, with underscores. They
            override the environment's preset, which overrides the defaults.
    """

    _spec: ClassVar[AgentSpec]

    @refusing_sb3_arguments
    def __init__(
        self,
        env: Any,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        custom = CustomModules(encoder, actor, critic)
        self._internals = AgentInternals.for_env(self._spec, env, custom, settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_internals" in vars(self) and not hasattr(type(self), name):
            self._internals.warn_if_setting(name, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        objects = copying.UserObjects.of(self._internals, self)
        return {
            "state": copying.StoredState.of(self._internals, objects),
            "objects": copying.pack(objects, self),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.__restore(pickled["state"], copying.unpack(pickled["objects"], self))

    def __deepcopy__(self: AgentT, memo: dict[int, Any]) -> AgentT:
        twin = memo[id(self)] = type(self).__new__(type(self))
        objects = copying.UserObjects.of(self._internals, self)
        state = copying.StoredState.of(self._internals, objects)
        twin.__restore(state, copying.deep_copy(objects, self, memo))
        return twin

    def __copy__(self: AgentT) -> AgentT:
        """A shallow copy is the same agent under another name: the two share all their state."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __restore(self, state: copying.StoredState, objects: copying.UserObjects) -> None:
        vars(self).update(objects.attributes)
        self._internals = copying.rebuild(self._spec, state, objects)

    @property
    def observation_space(self) -> Space:
        """The observation space of one environment."""
        return self._internals.spaces[0]

    @property
    def action_space(self) -> Space:
        """The action space of one environment."""
        return self._internals.spaces[1]

    @_UnlessAssigned
    def backend(self) -> Mapping[str, Any]:
        """Where and how the agent trains, as in a run's `summary.json`.

        The keys are `device`, `env_backend`, `net_backend`, `collector`, `update` and `fallbacks`.
        `collector` and `update` are each "fused" (compiled from end to end) or "python", and
        `fallbacks` has a sentence for each setting that rules out a faster path. A loaded agent has
        None for `env_backend` and `collector` until it has an environment.
        """
        internals = self._internals
        return MappingProxyType(internals.trainer.describe_backend(internals.env_factory))

    @_UnlessAssigned
    def settings(self) -> Mapping[str, Any]:
        """Every setting's present value, in a read-only mapping that the agent's class accepts."""
        settings = self._internals.settings
        return MappingProxyType(python_values(settings) | settings.resolved())

    def update_settings(self, **settings: Any) -> None:
        """Changes settings from the next update on, and in every later checkpoint.

        It takes coefficients and schedules, minibatch sizes, numbers of passes, exploration, and
        between runs, the budget. For any other setting it raises, and then changes nothing. With
        MPI, every rank must make the same change.
        """
        self._internals.update_settings(settings)

    @_UnlessAssigned
    def replay_buffer(self) -> ReplayBuffer:
        """An off-policy agent's own replay buffer, to sample from or to add demonstrations to.

        Its `observations`, `actions` and `rewards` are as the environment gives and takes them.
        Besides a step of each of `n_envs` instances, its `add` takes one transition, or any other
        number of consecutive ones. With MPI, each rank has its own.
        """
        return self._internals.replay_buffer

    @property
    def num_timesteps(self) -> int:
        """The number of environment steps that have been collected so far, by all ranks."""
        return self._internals.trainer.counters.timesteps

    @refusing_sb3_arguments
    def learn(
        self: AgentT,
        total_timesteps: float | None = None,
        callback: Any = None,
        *,
        total_episodes: float | None = None,
        progress_bar: bool | None = None,
    ) -> AgentT:
        """Trains for that many more steps or episodes, in whole rollouts, and returns the agent.

        Args:
            total_timesteps: environment steps, counted over all environments and ranks.
            callback: a `fastrl.Callback`, a function of `(run, report)`, or a list of those.
            total_episodes: a budget in episodes. With both budgets, the first to run out counts.
            progress_bar: show the progress, the return and the speed: in a bar on a terminal or in
                a notebook, and otherwise in lines. By default, only a notebook shows them.
        """
        budget, internals = _budget(total_timesteps, total_episodes), self._internals
        if (is_shown := optional(BOOLEAN).parse("progress_bar", progress_bar)) is None:
            is_shown = notebook_shell() is not None
        reports = internals.run(budget, Hooks(self, callback))
        if is_shown:
            _show_progress(reports, budget, internals)
        else:
            for _ in reports:
                pass
        return self

    def iterate(
        self,
        total_timesteps: float | None = None,
        callback: Any = None,
        *,
        total_episodes: float | None = None,
    ) -> Generator[Report, None, None]:
        """Trains as `learn` does, and yields a dict of metrics after each update."""
        budget = _budget(total_timesteps, total_episodes)
        return self._internals.run(budget, Hooks(self, callback), iterated=True)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Returns `(action, state)` for one observation, or `(actions, state)` for a batch.

        The actions are NumPy values in the action space. The state is None unless the policy is
        recurrent or stacks frames.

        Args:
            observation: as the environment gives it. The agent applies its own normalisation.
            state: what the previous call returned. None starts new episodes.
            episode_start: a flag for each observation, true where it begins a new episode.
            deterministic: take the most likely action. Otherwise the action is sampled.
            action_masks: the environment's masks, unless they are a part of the observation.
        """
        return self._internals.predictor.predict(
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
        """Returns the critic's estimate in the environment's reward units, as NumPy values.

        It takes one observation or a batch, as `predict` does. For vector rewards, the result has a
        last axis for their components. A central critic needs the `privileged_state`, unless that
        is a part of the observation.
        """
        return self._internals.predictor.value(observation, state, episode_start, privileged_state)

    def action_probabilities(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        action_masks: Any = None,
    ) -> Any:
        """Returns the probability that `predict` samples each discrete action, as NumPy values.

        It takes the arguments of `predict`. The last axis is laid out as an action mask is, with
        the classes of each entry of the action in turn. DQN's probabilities are epsilon-greedy.
        """
        return self._internals.predictor.probabilities(
            observation, state, episode_start, action_masks
        )

    def log_prob(
        self,
        observation: Any,
        actions: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        action_masks: Any = None,
    ) -> Any:
        """Returns the log-probability of each observation's action, as NumPy values.

        The actions are in the action space, and the other arguments are those of `predict`. For a
        `Box` it is a log-density in that space's units: of the Gaussian before any clipping, or of
        SAC's and TQC's squashed Gaussian. DDPG and TD3 are deterministic, and raise.
        """
        return self._internals.predictor.log_prob(
            observation, actions, state, episode_start, action_masks
        )

    def to_torch(self) -> TorchPolicy:
        """Returns a `torch.nn.Module` with a copy of the networks and the normalisers.

        It has the names of `state_dict`, so `load_state_dict(module.state_dict())` takes it back.
        """
        return TorchPolicy(self._internals.policy)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns copies of the weights and of the normalisers' statistics, on the CPU."""
        return cpu_copies(self._internals.policy.state_dict().shared)

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Loads the `state_dict` of an agent with the same networks and normalisers.

        The optimiser and the counters stay as they are.
        """
        require_tensors(state_dict)
        self._internals.load_weights(state_dict, "state_dict")

    def save(self, path: str | os.PathLike[str], *, replay: bool | None = None) -> None:
        """Writes a checkpoint, with all that `fastrl.load` needs to act or to go on training.

        Args:
            path: the file to write. It is replaced atomically.
            replay: whether to include the replay buffer. None follows the setting `save_replay`.
        """
        wanted = optional(BOOLEAN).parse("replay", replay)
        buffers = self._internals.replay_tensors(wanted=wanted)
        self._internals.snapshot().save(Path(path), buffers)

    def close(self) -> None:
        """Closes the environments that the agent has made. Training again makes new ones."""
        self._internals.trainer.close()


def internals_of(agent: Any) -> AgentInternals:
    """Raises for anything but an agent, since public functions pass on what they were given."""
    if not isinstance(agent, Agent):
        raise FastRLError(f"agent must be a fastrl agent, not {type(agent).__name__}")
    return agent._internals


def spec_of(agent_class: type[Agent]) -> AgentSpec:
    return agent_class._spec


def agent_around(agent_class: type[Agent], internals: AgentInternals) -> Agent:
    """Makes an agent from internals that are already built, as loading a checkpoint does."""
    agent = agent_class.__new__(agent_class)
    agent._internals = internals
    return agent
