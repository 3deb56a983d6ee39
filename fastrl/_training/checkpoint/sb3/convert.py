"""Turns a saved model into an agent, or gives its weights to an agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._config.registry import parse_for
from fastrl._envs.factory import EnvFactory
from fastrl._envs.gym.atari import SIDE, implied_settings, is_atari_id
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.observations import is_image
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.spaces.trees import leaves
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.checkpoint.sb3.extractor import as_encoder
from fastrl._training.checkpoint.sb3.hyperparameters import training_settings, warn_of_difference
from fastrl._training.checkpoint.sb3.inputs import (
    count_frames,
    is_sb3_image,
    with_transposable_images,
)
from fastrl._training.checkpoint.sb3.model import SavedModel
from fastrl._training.checkpoint.sb3.networks import Networks
from fastrl._training.checkpoint.sb3.pickles import name_of, to_array
from fastrl._training.checkpoint.sb3.training_state import restore_training
from fastrl._training.checkpoint.sb3.vec_normalize import VecNormalizeFile
from fastrl._training.checkpoint.sb3.weights import convert_weights
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError, log


def stored_settings(
    networks: Networks, env: Any, custom: CustomModules, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's settings. `env` is resolved or None, and `given` are the user's settings."""
    model, has_encoder = networks.model, custom.encoder is not None
    if custom.actor is not None or custom.critic is not None:
        raise FastRLError(
            "a Stable-Baselines3 model takes only encoder=, for its features extractor"
        )
    if not has_encoder:
        networks.require_built_in_extractor()
    values = training_settings(model) | networks.settings(has_encoder=has_encoder)
    values["activation"] = given.get("activation") or networks.activation()
    if networks.is_on_policy and model.algo != "trpo" and not networks.shares_extractor:
        if has_encoder:
            log.warning(
                "the model's critic had an extractor of its own (share_features_extractor), but it"
                " now reads the actor's: the actions stay the same, and the values do not"
            )
        else:  # This makes the critic separate, with a CNN of its own.
            values["n_critic_updates"] = values.get("n_epochs", 1)
    if is_atari_id(env):
        # This is the shape that `AtariWrapper` gives, which does what the preprocessing does.
        is_preprocessed = (model.spaces[0].shape or ())[1:] == (SIDE, SIDE)
        values["atari_preprocessing"] = is_preprocessed and not given.get("env_wrapper")
        values |= implied_settings(values | dict(given))
    _warn_of_untied_weights(networks)
    return parse_for(model.algo, values)


def _warn_of_untied_weights(networks: Networks) -> None:
    model, kwargs = networks.model, networks.model.policy_kwargs
    has_extractor = any(name.startswith(networks.actor.extractor) for name in model.weights)
    shares_by_default = model.algo == "trpo"
    keeps_one_extractor = model.algo in ("ppo", "a2c")
    tied = {
        "shared_lstm": kwargs.get("shared_lstm"),
        "the shared layers of net_arch": "mlp_extractor.shared_net.0.weight" in model.weights,
        "share_features_extractor": has_extractor
        and kwargs.get("share_features_extractor", shares_by_default)
        and not keeps_one_extractor,
    }
    for option, is_set in tied.items():
        if is_set:
            warn_of_difference(
                f"its actor and its critic each have their own copy, despite {option}"
            )
    if kwargs.get("full_std") is False and model.value("use_sde"):
        warn_of_difference("each action has its own standard deviations, despite full_std")
    images = any(is_sb3_image(leaf) for _, leaf in leaves(model.spaces[0]))
    if images and not has_extractor and kwargs.get("normalize_images", True):
        warn_of_difference("its MLP reads pixels from 0 to 255, so it needs a lower learning_rate")


def observation_space(seen: Space, env_factory: EnvFactory | None) -> tuple[Space, int]:
    """The agent's observation space, and the number of frames that it stacks."""
    given = env_factory.spaces[0] if env_factory else seen
    frames = count_frames(seen, given)
    if frames is None:  # The agent will refuse this environment, and say what the spaces are.
        given, frames = seen, 1
    if frames > 1:
        log.warning(
            f"the model saw {frames} of this environment's observations at once, so frame_stack is"
            f" {frames}. A new stack repeats the first frame, where VecFrameStack has zeros"
        )
    # The model's own space says whether `VecNormalize` had turned an image into floats.
    if given.shape and given.shape == seen.shape:
        given = seen
    return with_transposable_images(given), frames


def design_of(
    networks: Networks,
    space: Space,
    env_factory: EnvFactory | None,
    custom: CustomModules,
    values: Mapping[str, Any],
) -> tuple[tuple[Space, Space], TaskSpec, CustomModules]:
    """The spaces, the task spec and the modules of an agent that observes `space`."""
    model, masks = networks.model, values["use_masks"]
    if masks and env_factory is not None:
        probe = env_factory.probe(values["seed"])
        masks = probe is not None and probe.has_masks()
        if not masks:
            log.warning(f"the model trained with action masks, and {env_factory.name} gives none")
    has_mask_key = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
    images = cnn = bool(networks.towers)
    if custom.encoder is not None:
        normalizes = bool(model.policy_kwargs.get("normalize_images", True))
        custom = CustomModules(as_encoder(custom.encoder, space, values["frame_stack"], normalizes))
        images, cnn = any(is_image(leaf) for _, leaf in leaves(space)), False
    task_spec = TaskSpec(masks=masks, observes_mask=masks and has_mask_key, images=images, cnn=cnn)
    return (space, model.spaces[1]), task_spec, custom


def give_weights(
    networks: Networks, agent: AgentInternals, statistics: VecNormalizeFile | None
) -> bool:
    """Loads the weights and the normalisers. Returns whether the weights kept their values."""
    seen, policy = networks.model.spaces[0], agent.policy
    if count_frames(seen, agent.spaces[0]) != policy.layout.frame_stack.parts:
        raise FastRLError(
            f"its observation space is {seen}, but the agent's is {agent.spaces[0]} with a"
            f" frame_stack of {agent.settings.frame_stack}"
        )
    if policy.layout.codec.observations.hidden:
        raise FastRLError(
            f"its actor reads the observation's {policy.layout.codec.observations.hidden}, and this"
            " agent's does not: open it with fastrl.load, and train that agent"
        )
    conversion = convert_weights(networks, agent)
    own = policy.state_dict().shared
    # The actions do not depend on these parts, so they may start afresh.
    optional = ("reward_normalizer.", "value_normalizer.", "aux_critic.")
    tensors = {name: tensor for name, tensor in own.items() if name.startswith(optional)}
    if statistics is not None:
        tensors |= statistics.tensors_for(agent, seen)
    agent.load_weights(tensors | conversion.result, "model")
    return conversion.only_moves


def give_everything(
    networks: Networks, agent: AgentInternals, statistics: VecNormalizeFile | None
) -> None:
    kept_values = give_weights(networks, agent, statistics)
    restore_training(networks, agent, with_moments=kept_values)


def warn_if_normalized(model: SavedModel) -> None:
    """Looks for signs that the model trained inside a `VecNormalize`, which is saved apart."""
    if model.data.get("_last_original_obs") is None:
        return
    if "gae_lambda" not in model.data:
        # An off-policy model has that attribute in any case. But its latest observation may have
        # left the space's bounds or changed its dtype.
        space, latest = model.spaces[0], model.value("_last_obs")
        if not isinstance(space, spaces.Box) or name_of(latest) == "NoneType":
            return
        observations = to_array(latest)
        is_within = np.all((space.low <= observations) & (observations <= space.high))
        if is_within and observations.dtype == space.dtype:
            return
    log.warning(
        "the model seems to have trained inside a VecNormalize, whose statistics are in a file of"
        " their own: pass that file as vec_normalize (--vec-normalize)"
    )
