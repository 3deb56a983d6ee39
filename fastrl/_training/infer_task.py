"""Works out an agent's task spec from its environment and settings, and checks that they fit."""

from collections.abc import Mapping
from typing import Any

from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.on_policy import OnPolicySettings
from fastrl._envs.factory import EnvFactory
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.groups import critic_groups, privileged_key
from fastrl._envs.spaces.observations import is_image
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.spaces.trees import leaves
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.policy import ON_POLICY
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.seeding import RngStream, first_env_seed


def group_settings(
    env_factory: EnvFactory, settings_class: type[AgentSettings], values: Mapping[str, Any]
) -> dict[str, bool]:
    """Turns `central_critic` on for a batched simulator that has a group for the critic.

    It stays as it is if the `values` mention it, or if they cannot go with it.
    """
    if not env_factory.is_simulator or "central_critic" in values:
        return {}
    space = env_factory.spaces[0]
    key = privileged_key(space, values.get("state_key", TaskSpec.state_key))
    if key not in critic_groups(space):
        return {}
    try:
        settings_class(**values, central_critic=True)
    except (FastRLError, TypeError):  # An algorithm without the setting raises the second.
        return {}
    return {"central_critic": True}


def infer_task_spec(
    env_factory: EnvFactory, settings: AgentSettings, custom: CustomModules, rank: int
) -> TaskSpec:
    s = settings
    if isinstance(s, OffPolicyActorCriticSettings):
        env_factory.bound_actions(strict=s.strict)
    probe = env_factory.probe(first_env_seed(s.seed, RngStream.TRAINING_ENVS) + rank * s.n_envs)
    self_play = env_factory.is_turn_based if s.self_play is None else s.self_play
    if self_play and env_factory.n_agents < 2:
        raise FastRLError(
            f"self_play needs a multi-agent environment, and {env_factory.name} has one agent"
        )
    state_space, state_key = None, s.state_key
    if s.central_critic:
        if probe is None:
            raise FastRLError(
                f"central_critic needs a privileged state, and {env_factory.name} on"
                f" {env_factory.backend} has none"
            )
        state_key = privileged_key(env_factory.spaces[0], s.state_key)
        state_space = probe.state_space(state_key)
    hidden = [state_key] if s.central_critic else []
    _warn_of_critic_groups(env_factory, hidden, s)
    images, cnn = _image_handling(env_factory.spaces[0], hidden, s, custom)
    task_spec = TaskSpec(
        masks=s.use_masks and probe is not None and probe.has_masks(),
        state_space=state_space,
        state_key=state_key,
        rewards=1 if probe is None else probe.reward_size(),
        agents=1 if self_play else env_factory.n_agents,
        self_play=self_play,
        images=images,
        cnn=cnn,
    )
    require_fit(task_spec, s, env_factory.name)
    return task_spec


def _warn_of_critic_groups(env_factory: EnvFactory, hidden: list[str], s: AgentSettings) -> None:
    for group in critic_groups(env_factory.spaces[0]):
        if group in hidden:
            continue
        remedy = "set central_critic to keep it from the actor"
        if s.central_critic:
            remedy = f"the central critic reads only {hidden[0]}, and state_key chooses another"
        log.warning(
            f"the actor reads {env_factory.name}'s observation group {group}, whose name says that"
            f" it is for the critic alone; {remedy}"
        )


def _image_handling(
    space: Space, hidden: list[str], s: AgentSettings, custom: CustomModules
) -> tuple[bool, bool]:
    """Returns whether images are kept as bytes, and whether the built-in CNN reads them."""
    paths = [p for p, leaf in leaves(space) if is_image(leaf) and not (p and p[0] in hidden)]
    obstacle = None
    if not paths:
        obstacle = f"{space} holds no image, which is a Box of uint8 from 0 to 255"
    elif s.obs_differences:
        obstacle = "obs_differences makes numbers of its pixels"
    elif s.net_backend == "native":
        obstacle = "net_backend is native"
    if s.cnn and (reason := obstacle or (custom.encoder is not None and "there is an encoder")):
        raise FastRLError(f"cnn cannot be used, since {reason}")
    if paths and obstacle and s.cnn is None and not custom.present():
        log.warning("an MLP reads the images, and no CNN, since %s", obstacle)
    if obstacle or s.cnn is False:
        return False, False
    if s.cnn or not custom.present():
        return True, True
    return paths != [()] or not s.normalize_obs, False


def require_fit(task_spec: TaskSpec, settings: AgentSettings, name: str) -> None:
    """Raises if the algorithm, with these settings, cannot train on this task."""
    spec, is_on_policy = settings.network_spec, isinstance(settings, OnPolicySettings)
    if task_spec.rewards > 1 and (spec.linear_baseline or not is_on_policy):
        fit = "baseline mlp" if spec.linear_baseline else f"one of {ON_POLICY}"
        raise FastRLError(
            f"{name}'s rewards have {task_spec.rewards} components, and this critic has one value:"
            f" take {fit}, or sum them in a wrapper"
        )
    if spec.other_actions and task_spec.agents == 1:
        raise FastRLError(
            f"critic_sees_actions needs agents that share the policy, unlike {name}'s"
        )
    whole_episodes = isinstance(settings, OnPolicySettings) and settings.collects_whole_episodes
    if whole_episodes and task_spec.agents > 1:
        raise FastRLError(
            f"batch_episodes and warmup_episodes need one agent in each environment, and {name}"
            f" has {task_spec.agents}"
        )


def require_trainable(task_spec: TaskSpec, env_factory: EnvFactory) -> None:
    """Raises if a loaded agent cannot go on training in this environment."""
    if task_spec.self_play and env_factory.n_agents < 2:
        raise FastRLError(f"the agent trains by self_play, and {env_factory.name} has one agent")
    if not task_spec.self_play and env_factory.n_agents != task_spec.agents:
        raise FastRLError(
            f"the agent has trained with {task_spec.agents} in each environment, and"
            f" {env_factory.name} has {env_factory.n_agents} agents: start a new one from its"
            " weights"
        )
