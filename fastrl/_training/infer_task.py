"""The one place that decides what an agent makes of its environment."""

from fastrl._config.base import AgentSettings
from fastrl._envs.factory import EnvSource
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.observations import is_image
from fastrl._envs.spaces.task_spec import Traits
from fastrl._envs.spaces.trees import leaves
from fastrl._models.modules.actor_critic import Parts
from fastrl._models.policy import ON_POLICY
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.seeding import Purpose, first_env_seed


def choose_traits(source: EnvSource, settings: AgentSettings, own: Parts, rank: int) -> Traits:
    s = settings
    probe = source.probe(first_env_seed(s.seed, Purpose.TRAINING_ENVS) + rank * s.n_envs)
    self_play = source.is_turn_based if s.self_play is None else s.self_play
    if self_play and source.seats < 2:
        raise FastRLError(f"self_play needs a game of several agents, and {source.name} has one")
    state_space = None
    if s.central_critic:
        if probe is None:
            raise FastRLError(
                f"central_critic needs a privileged state, and {source.name} on {source.backend}"
                " has none"
            )
        state_space = probe.state_space(s.state_key)
    hidden = [s.state_key] * s.central_critic
    images, cnn = _of_images(source.spaces[0], hidden, s, own)
    traits = Traits(
        masks=s.use_masks and probe is not None and probe.has_masks(),
        state_space=state_space,
        state_key=s.state_key,
        rewards=1 if probe is None else probe.reward_size(),
        agents=1 if self_play else source.seats,
        self_play=self_play,
        images=images,
        cnn=cnn,
    )
    require_fit(traits, s, source.name)
    return traits


def _of_images(space: Space, hidden: list[str], s: AgentSettings, own: Parts) -> tuple[bool, bool]:
    """Whether images are kept as bytes, and whether the built-in CNN reads them."""
    paths = [p for p, leaf in leaves(space) if is_image(leaf) and not (p and p[0] in hidden)]
    against = None
    if not paths:
        against = f"{space} holds no image, which is a Box of uint8 from 0 to 255"
    elif s.obs_differences:
        against = "obs_differences makes numbers of its pixels"
    elif s.net_backend == "native":
        against = "net_backend is native"
    if s.cnn and (reason := against or (own.encoder is not None and "there is an encoder")):
        raise FastRLError(f"cnn cannot be used, since {reason}")
    if paths and against and s.cnn is None and not own.present():
        log.warning("an MLP reads the images, and no CNN, since %s", against)
    if against or s.cnn is False:
        return False, False
    if s.cnn or not own.present():
        return True, True
    return paths != [()] or not s.normalize_obs, False


def require_fit(traits: Traits, settings: AgentSettings, name: str) -> None:
    """Refuses what the algorithm cannot do with these settings."""
    layout = settings.layout
    if traits.rewards > 1 and not layout.vector_values:
        fit = "baseline mlp" if layout.linear_baseline else f"one of {ON_POLICY}"
        raise FastRLError(
            f"{name}'s rewards have {traits.rewards} components, and this critic has one value:"
            f" take {fit}, or sum them in a wrapper"
        )
    if layout.other_actions and traits.agents == 1:
        raise FastRLError(
            f"critic_sees_actions needs agents that share the policy, unlike {name}'s"
        )
    if layout.whole_episodes and traits.agents > 1:
        raise FastRLError(
            f"batch_episodes and warmup_episodes need one agent in each environment, and {name}"
            f" has {traits.agents}"
        )


def require_trainable(traits: Traits, source: EnvSource) -> None:
    """For a loaded agent and the environment that it is to train on."""
    if traits.self_play and source.seats < 2:
        raise FastRLError(f"the agent trains by self_play, and {source.name} has one agent")
    if not traits.self_play and source.seats != traits.agents:
        raise FastRLError(
            f"the agent has trained with {traits.agents} in each environment, and {source.name} has"
            f" {source.seats} agents: start a new one from its weights"
        )
