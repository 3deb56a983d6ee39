"""Translates rl_games' YAML files for PPO and SAC, with the meanings of its version 1.6."""

import math
import re
from collections.abc import Mapping
from typing import Any

from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    DEVICE,
    FINITE,
    NATURAL,
    POSITIVE,
    SIZES,
    choice,
    either,
    integer,
    number,
    text,
)
from fastrl._config.schedules import Linear
from fastrl._config.sections import Section
from fastrl._utils.errors import FastRLError, fall_back

Settings = dict[str, Any]

_ALGORITHMS = {"a2c_continuous": "ppo", "a2c_discrete": "ppo", "sac": "sac"}
_MODELS = {
    "ppo": ("continuous_a2c_logstd", "discrete_a2c", "multi_discrete_a2c"),
    "sac": ("soft_actor_critic",),
}
_NETWORKS = {"ppo": "actor_critic", "sac": "soft_actor_critic"}
_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "elu": "elu", "gelu": "gelu", "swish": "silu"}
_IS_ORTHOGONAL = {"default": False, "orthogonal": True, "orthogonal_initializer": True}
_SCHEDULES = {
    "adaptive": "adaptive",
    "linear": "linear",
    **dict.fromkeys(("none", "constant", "identity", "fixed")),
}
_ADAPT_EVERY = {"legacy": "minibatch", "per_minibatch": "minibatch", "standard": "epoch"}
# These decide what is named, printed, saved or played back, and not what is learnt.
_NOT_ABOUT_LEARNING = (
    *("name", "full_experiment_name", "train_dir", "log_path", "network_path", "player"),
    *("print_stats", "use_diagnostics", "games_to_track", "save_best_after", "torch_compile"),
    "vecenv_type",
)
# rl_games' schedules end at these values.
_LEAST_RATE, _LEAST_ENTROPY_COEF = 1e-6, 1e-4
_FRACTION, _NOT_NEGATIVE = number(0, 1), number(0)
_COUNT_OR_UNSET = integer(-1)
_MOST_KEYS_LISTED = 12


def _given(**settings: Any) -> Settings:
    return {name: value for name, value in settings.items() if value is not None}


def _count(section: Section, key: str) -> int | None:
    """rl_games writes -1 or 0 for a count that is not set."""
    count: int = section.take(key, _COUNT_OR_UNSET, -1)
    return count if count > 0 else None


def _mlp(network: Section) -> Settings:
    mlp = network.child("mlp")
    initializer = mlp.child("initializer")
    is_orthogonal = initializer.choose("name", _IS_ORTHOGONAL, False)
    if not is_orthogonal:
        initializer.ignore("scale", "gain", "std")  # The default initialiser takes no notice.
    elif abs(initializer.take("gain", FINITE, math.sqrt(2)) - math.sqrt(2)) > 0.01:
        initializer.refuse("gain", "only 1.41 is supported")
    mlp.child("regularizer").allow(name=None)
    mlp.allow(d2rl=False, norm_only_first_layer=False)
    network.allow(normalization=None, value_activation=None, value_shape=1)
    return _given(
        net_arch=mlp.take("units", SIZES),
        activation=mlp.choose("activation", _ACTIVATIONS),
        ortho_init=is_orthogonal,
    )


def _gaussian(continuous: Section) -> Settings:
    continuous.allow(mu_activation=None, sigma_activation=None)
    mu_init, sigma_init = continuous.child("mu_init"), continuous.child("sigma_init")
    mu_init.choose("name", {"default": None})
    mu_init.ignore("scale", "gain", "std")
    sigma_init.choose("name", {"const_initializer": None})
    is_fixed = continuous.take("fixed_sigma", BOOLEAN, True)
    start = sigma_init.take("val", FINITE, sigma_init.take("value", FINITE))
    if start and not is_fixed:
        sigma_init.refuse("val", "without fixed_sigma, only 0 is supported")
    # A fixed sigma is still learnt. It is only the same in every state.
    return _given(log_std_init=start, std_mode=None if is_fixed else "state_dependent")


def _reward_shaper(shaper: Section) -> Settings:
    shaper.allow(log_val=False, is_torch=True)
    low, high = shaper.take("min_val", FINITE), shaper.take("max_val", FINITE)
    if (low, high) != (None, None) and (low is None or high != -low):
        shaper.refuse("max_val" if low is None else "min_val", "the two limits must be symmetric")
    return _given(
        reward_scale=shaper.take("scale_value", POSITIVE),
        reward_shift=shaper.take("shift_value", FINITE),
        reward_clip=high,
    )


def _self_play(config: Section) -> Settings:
    is_on = config.take("self_play", BOOLEAN, False) or "self_play_config" in config
    pool = config.child("self_play_config")
    pool.allow(env_update_num=1, check_scores=False)
    return _given(
        self_play=is_on or None,
        promotion_score=pool.take("update_score", FINITE),
        promotion_games=pool.take("games_to_check", COUNT),
    )


class _Translation:
    """The methods add to `settings`. The `flags` decide the sizes that others are derived from."""

    def __init__(self, table: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        self.file, self._flags = Section(table), flags
        self._params = self.file.child("params")
        self._config, self._network = self._params.child("config"), self._params.child("network")
        self.settings: Settings = {"preset": False}
        self.differences: list[tuple[str, str]] = []
        """What fastrl does a little differently: each key's problem, and what is used instead."""

    def translate(self) -> None:
        kind = self._params.child("algo").take("name", choice(*_ALGORITHMS), "a2c_continuous")
        algo = self.settings["algo"] = _ALGORITHMS[kind]
        self._params.child("model").choose("name", dict.fromkeys(_MODELS[algo]))
        self._network.choose("name", {_NETWORKS[algo]: None})
        self._environment()
        self._shared()
        if algo == "sac":
            self._sac()
        else:
            self._ppo(is_discrete=kind == "a2c_discrete")

    def _environment(self) -> None:
        name, options = self._config.take("env_name", text("ID")), self._config.child("env_config")
        options.ignore("seed")  # The environments' seeds follow from the run's.
        if name == "envpool":
            options.allow(has_lives=False, use_dict_obs_space=False, flatten_obs=False)
            name, self.settings["env_backend"] = options.take("env_name", text("ID")), "envpool"
        elif name in ("openai_gym", "gymnasium"):
            name = options.take("name", text("ID"), options.take("env_name", text("ID")))
            self.settings |= _given(frame_stack=options.take("frames", COUNT))
        if name is not None and re.search(r"-v\d+$", name):
            self.settings["env"] = name
        elif name is not None and "env" not in self._flags:
            raise FastRLError(f"its environment {name} is no Gymnasium id, so pass --env")
        self.settings |= _given(env_kwargs=options.take_rest() or None)
        # Isaac Lab's launcher reads this section.
        self._params.child("env").allow(clip_observations=math.inf, clip_actions=math.inf)

    def _shared(self) -> None:
        params, config = self._params, self._config
        params.allow(load_checkpoint=False)
        params.ignore("load_path")
        config.ignore(*_NOT_ABOUT_LEARNING)
        config.allow(multi_gpu=False, is_train=True, value_bootstrap=True)
        config.allow(population_based_training=False, features=None)
        if config.take("mixed_precision", BOOLEAN):
            self.differences.append(("mixed_precision is not available", "float32"))
        seed = params.take("seed", _COUNT_OR_UNSET, -1)
        threads = params.take("torch_threads", either(NATURAL, choice("auto")))
        self.settings |= _mlp(self._network) | _reward_shaper(config.child("reward_shaper"))
        self.settings |= _given(
            seed=seed if seed >= 0 else None,
            threads=None if threads in (0, "auto") else threads,
            device=config.take("device", DEVICE, config.take("device_name", DEVICE)),
            n_envs=_count(config, "num_actors"),
            gamma=config.take("gamma", _FRACTION),
            normalize_obs=config.take("normalize_input", BOOLEAN),
            stop_at_return=config.take("score_to_win", FINITE),
        )

    def _size(self, setting: str, key: str, needed_by: str) -> int:
        value = self._flags.get(setting, self.settings.get(setting))
        if value is None:
            flag = "--" + setting.replace("_", "-")
            raise FastRLError(
                f"its {needed_by} depends on {key}, which it leaves open: pass {flag}"
            )
        return int(COUNT.parse(setting, value))

    def _timesteps(self, key: str, epochs: int | None, steps_per_env: int | None) -> int | None:
        """In one of rl_games' epochs, each instance takes `steps_per_env` steps, or a rollout's."""
        if epochs is None:
            return None
        steps = steps_per_env or self._size("n_steps", "horizon_length", key)
        return epochs * steps * self._size("n_envs", "num_actors", key)

    def _length(self, steps_per_env: int | None = None) -> None:
        config = self._config
        epochs, limits = _count(config, "max_epochs"), [_count(config, "max_frames")]
        if "total_timesteps" not in self._flags:
            limits.append(self._timesteps("max_epochs", epochs, steps_per_env))
        period = _count(config, "save_frequency")
        self.settings |= _given(
            total_timesteps=min(filter(None, limits), default=None),
            save_freq=self._timesteps("save_frequency", period, steps_per_env),
        )

    def _minibatch(self, section: Section) -> int | None:
        size, per_env = _count(section, "minibatch_size"), _count(section, "minibatch_size_per_env")
        if size is None and per_env is not None:
            return per_env * self._size("n_envs", "num_actors", "minibatch_size_per_env")
        return size

    def _ppo(self, *, is_discrete: bool) -> None:
        config, space = self._config, self._network.child("space")
        space.allow(discrete=None, multi_discrete=None)
        config.allow(ppo=True, use_smooth_clamp=False, normalize_rms_advantage=False)
        config.allow(clip_actions=True, zero_rnn_on_done=True, epochs_between_resets=0)
        config.allow(ignore_dead_batches=False, freeze_critic=False)
        clip_range = config.take("e_clip", POSITIVE, 0.2)
        critic_coef = config.take("critic_coef", _NOT_NEGATIVE)
        grad_norm = config.take("grad_norm", POSITIVE, 1.0)
        self.settings |= _gaussian(space.child("continuous")) | _self_play(config)
        self.settings |= _given(
            n_steps=config.take("horizon_length", COUNT),
            batch_size=self._minibatch(config),
            n_epochs=config.take("mini_epochs", COUNT),
            gae_lambda=config.take("tau", _FRACTION),
            clip_range=clip_range,
            clip_range_vf=clip_range if config.take("clip_value", BOOLEAN) else None,
            # rl_games halves the squared error.
            vf_coef=None if critic_coef is None else critic_coef / 2,
            ent_coef=config.take("entropy_coef", _NOT_NEGATIVE),
            bounds_loss_coef=config.take("bounds_loss_coef", _NOT_NEGATIVE),
            weight_decay=config.take("weight_decay", _NOT_NEGATIVE),
            normalize_advantage=config.take("normalize_advantage", BOOLEAN),
            normalize_value=config.take("normalize_value", BOOLEAN),
            use_masks=config.take("use_action_masks", BOOLEAN),
            shared_trunk=not self._network.take("separate", BOOLEAN, False),
        )
        self.settings["max_grad_norm"] = (
            grad_norm if config.take("truncate_grads", BOOLEAN) else None
        )
        if self.settings.get("bounds_loss_coef"):
            config.choose("bound_loss_type", {"bound": None})
        else:
            config.ignore("bound_loss_type")
        if self.settings.get("weight_decay"):
            self.differences.append(("weight_decay is an L2 penalty in rl_games", "AdamW's decay"))
        self._length()
        self._schedule(is_discrete=is_discrete)
        has_head = config.take("use_experimental_cv", BOOLEAN, not is_discrete)
        has_central_critic = "central_value_config" in config
        central = config.child("central_value_config")
        if has_central_critic:
            self._central_critic(central, has_value_head=has_head)
        self._rnn()

    def _schedule(self, *, is_discrete: bool) -> None:
        config = self._config
        rate = config.take("learning_rate", POSITIVE, 3e-4)
        schedule, kl = (
            config.choose("lr_schedule", _SCHEDULES),
            config.take("kl_threshold", POSITIVE),
        )
        every = config.choose("schedule_type", _ADAPT_EVERY, "minibatch")
        anneals_entropy = config.take("schedule_entropy", BOOLEAN)
        config.allow(min_lr=_LEAST_RATE, max_lr=1e-2, lr_multiplier=1.5)
        self.settings["learning_rate"] = rate
        if schedule == "adaptive":
            if kl is None:
                raise FastRLError("its lr_schedule is adaptive, which needs a kl_threshold")
            # rl_games' discrete PPO takes no notice of `schedule_type`.
            self.settings |= {"desired_kl": kl, "adapt_every": "epoch" if is_discrete else every}
        elif schedule == "linear":
            self.settings["learning_rate"] = Linear(rate, _LEAST_RATE)
            if anneals_entropy:
                start = self.settings.get("ent_coef", 0.0)
                self.settings["ent_coef"] = Linear(start, _LEAST_ENTROPY_COEF)

    def _central_critic(self, central: Section, *, has_value_head: bool) -> None:
        network, s = central.child("network"), self.settings
        network.choose("name", {"actor_critic": None})
        network.allow(central_value=True)
        mlp = _mlp(network)
        for name, key in (("activation", "mlp.activation"), ("ortho_init", "mlp.initializer")):
            if mlp.get(name, s.get(name)) != s.get(name):
                network.refuse(key, "it must be the actor's")
        if "joint_obs_actions" in network:
            s["critic_sees_actions"] = True
        actions = network.child("joint_obs_actions")
        actions.allow(embedding=False)
        actions.ignore("embedding_scale", "mlp_scale")
        central.allow(weight_decay=s.get("weight_decay", 0), mixed_precision=False)
        rate = central.take("learning_rate", POSITIVE)
        if rate and central.choose("lr_schedule", _SCHEDULES) == "linear":
            rate = Linear(rate, _LEAST_RATE)
        central.ignore("kl_threshold", "schedule_type")  # rl_games never adapts this rate.
        clip_range = central.take("e_clip", POSITIVE, 0.2)
        grad_norm = central.take("grad_norm", POSITIVE, 1.0)
        s |= _given(
            critic_net_arch=mlp.get("net_arch"),
            critic_learning_rate=rate,
            critic_batch_size=self._minibatch(central),
            n_critic_updates=central.take("mini_epochs", COUNT),
            normalize_state=central.take("normalize_input", BOOLEAN),
        )
        if central.take("truncate_grads", BOOLEAN):
            s["critic_max_grad_norm"] = grad_norm
        elif s["max_grad_norm"] is not None:
            s["critic_max_grad_norm"] = 1e30  # Unset, it would be the actor's.
        s["clip_range_vf"] = clip_range if central.take("clip_value", BOOLEAN) else None
        # The actor's network keeps its own value head, which matters only if they share layers.
        s["actor_value_head"] = has_value_head and s["shared_trunk"]
        s |= {"central_critic": True, "shared_trunk": False}

    def _rnn(self) -> None:
        s, has_rnn, rnn = self.settings, "rnn" in self._network, self._network.child("rnn")
        length = self._config.take("seq_length", COUNT, self._config.take("seq_len", COUNT, 4))
        self._config.ignore("bptt_length")  # rl_games does not use it.
        if not has_rnn:
            return
        rnn.allow(layers=1, layer_norm=False, concat_input=False, concat_output=False)
        s |= _given(
            rnn=rnn.choose("name", {"lstm": "lstm", "gru": "gru"}, "lstm"),
            rnn_size=rnn.take("units", COUNT),
            rnn_for="actor" if s.get("central_critic") else "both",
            sequence_length=length,
        )
        # fastrl's recurrent layers follow a shared trunk, and come before any other hidden layers.
        if rnn.take("before_mlp", BOOLEAN, False) == s["shared_trunk"]:
            rnn.refuse("before_mlp", "it must be true exactly if the critic is separate")
        elif s["shared_trunk"]:
            problem = "the actor and the critic cannot share the recurrent layer of rnn"
            self.differences.append((problem, "one for each"))

    def _sac(self) -> None:
        config, network = self._config, self._network
        network.allow(separate=True)
        network.child("space").ignore("continuous")  # Its SAC reads nothing from there.
        usual_betas = [0.9, 0.999]
        config.allow(actor_betas=usual_betas, critic_betas=usual_betas, alphas_betas=usual_betas)
        config.allow(target_entropy_coef=1, policy_frequency=1, critic_grad_clip=0, weight_decay=0)
        config.ignore("max_env_steps")  # It tells a time limit apart, which `truncated` does here.
        if "log_std_bounds" in network:
            self.differences.append(("log_std_bounds cannot be chosen", "-20 and 2"))
        network.ignore("log_std_bounds")
        steps = config.take("num_steps_per_episode", COUNT, 1)
        warmup_epochs = config.take("num_warmup_steps", NATURAL)
        warmup = config.take("num_warmup_frames", NATURAL)
        self.settings.setdefault("n_envs", 1)
        if warmup is None:
            warmup = self._timesteps("num_warmup_steps", warmup_epochs, steps)
        alpha, alpha_rate = (
            config.take("init_alpha", POSITIVE, 1.0),
            config.take("alpha_lr", POSITIVE),
        )
        is_learnt = config.take("learnable_temperature", BOOLEAN, True)
        self.settings |= _given(
            batch_size=config.take("batch_size", COUNT),
            buffer_size=config.take("replay_buffer_size", COUNT),
            learning_starts=warmup,
            gradient_steps=config.take("num_updates_per_step", COUNT),
            tau=config.take("critic_tau", _FRACTION),
            learning_rate=config.take("actor_lr", POSITIVE),
            critic_learning_rate=config.take("critic_lr", POSITIVE),
            ent_coef=f"auto_{alpha}" if is_learnt else alpha,
            ent_coef_learning_rate=alpha_rate if is_learnt else None,
        )
        self._length(steps)


def translate(table: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Returns fastrl's settings. A single error lists every key that cannot be honoured."""
    translation = _Translation(table, flags)
    translation.translate()
    if keys := list(translation.file.unsupported()):
        more = len(keys) - _MOST_KEYS_LISTED
        raise FastRLError(
            f"unknown or unsupported keys of rl_games: {', '.join(keys[:_MOST_KEYS_LISTED])}"
            + (f" and {more:,} more" if more > 0 else "")
        )
    algo = translation.settings["algo"]
    if str(flags.get("algo", algo)).lower() != algo:
        raise FastRLError(f"it is rl_games' file for {algo}, but --algo is {flags['algo']}")
    for problem, replacement in translation.differences:
        fall_back(problem, replacement, strict=bool(flags.get("strict")))
    return translation.settings
