"""Models that Stable-Baselines3 has saved act as they do there, and can train on."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import utils
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._training.agent import internals_of

from support.sb3_models import (
    MIXED,
    PICTURE,
    TORQUES,
    VECTOR,
    Noise,
    assert_alike,
    assert_close,
    observations_of,
    saved,
    small_model,
)

pytestmark = pytest.mark.usefixtures("one_thread")
THREE = Discrete(3)
NARROW_CNN = {"features_extractor_kwargs": {"features_dim": 9}}
NARROW_CNNS = {"features_extractor_kwargs": {"cnn_output_dim": 9}}
UNSHARED = {"share_features_extractor": False}
POLICIES = {id(PICTURE): "CnnPolicy", id(MIXED): "MultiInputPolicy"}
MODELS = [
    (PPO, VECTOR, TORQUES, {"net_arch": {"pi": [4], "vf": [5, 3]}, "activation_fn": nn.ELU}),
    (PPO, Discrete(4), MultiDiscrete([2, 3]), {"net_arch": {"vf": [3]}}),
    (PPO, MultiDiscrete([2, 3]), MultiBinary(3), {"net_arch": []}),
    (PPO, Box(-1, 1, (2, 3)), Box(-1, 1, (2, 2)), {"activation_fn": nn.LeakyReLU}),
    (PPO, PICTURE, THREE, {"net_arch": []}),
    (PPO, MIXED, TORQUES, NARROW_CNNS | UNSHARED),
    (A2C, VECTOR, THREE, {"activation_fn": nn.SiLU}),
    (TRPO, VECTOR, TORQUES, {}),
    (TRPO, PICTURE, THREE, NARROW_CNN | {"normalize_images": False}),
    (MaskablePPO, VECTOR, MultiBinary(2), {}),
    (DQN, VECTOR, THREE, {"activation_fn": nn.GELU}),
    (DQN, MIXED, THREE, NARROW_CNNS),
    (QRDQN, VECTOR, THREE, {"n_quantiles": 5}),
    (DDPG, VECTOR, TORQUES, {"activation_fn": nn.Tanh}),
    (TD3, VECTOR, TORQUES, {"net_arch": {"pi": [4], "qf": [5, 3]}}),
    (TD3, PICTURE, TORQUES, NARROW_CNN | {"share_features_extractor": True}),
    (SAC, VECTOR, TORQUES, {"n_critics": 3}),
    (SAC, MIXED, TORQUES, NARROW_CNNS | {"net_arch": []}),
    (TQC, VECTOR, TORQUES, {"n_quantiles": 4}),
]


def case_id(value):
    return getattr(value, "__name__", type(value).__name__)


@pytest.mark.parametrize(("algorithm", "space", "actions", "kwargs"), MODELS, ids=case_id)
def test_a_model_acts_alike_and_trains_on(algorithm, space, actions, kwargs, tmp_path):
    env, policy = Noise(space, actions), POLICIES.get(id(space), "MlpPolicy")
    model, observations = small_model(algorithm, policy, env, kwargs), observations_of(space)
    agent = fastrl.load(saved(model, tmp_path))
    assert type(agent).__name__ == algorithm.__name__.removeprefix("Maskable")
    assert agent.action_space == actions
    assert_alike(agent, model, observations)

    agent.save(tmp_path / "converted")
    again = fastrl.load(tmp_path / "converted", Noise(space, actions))
    assert_alike(again, model, observations)
    if algorithm is not MaskablePPO:
        assert not np.array_equal(again.learn(16).value(observations), agent.value(observations))


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [(PPO, {"use_expln": True}), (A2C, {"full_std": False}), (SAC, {"net_arch": []}), (TQC, {})],
    ids=case_id,
)
def test_a_model_with_gsde_has_the_same_distribution(algorithm, kwargs, tmp_path):
    kwargs = kwargs | {"log_std_init": 0}
    model = small_model(algorithm, "MlpPolicy", Noise(), kwargs, use_sde=True, sde_sample_freq=4)
    agent, observations = fastrl.load(saved(model, tmp_path), Noise()), observations_of(VECTOR)
    assert_alike(agent, model, 3 * observations)  # These reach SAC's limit on the mean.
    assert agent.settings["sde_sample_freq"] == 4
    policy = internals_of(agent).policy
    log_std = policy.actor.forward(torch.from_numpy(observations), ["log_std"])["log_std"]
    model.predict(observations)
    theirs = getattr(model.policy, "actor", model.policy).action_dist.distribution
    assert_close(log_std.exp(), theirs.stddev.detach())
    assert agent.learn(16).num_timesteps >= 16


def test_bounds_are_exact_however_many_there_are(tmp_path):
    space = Box(-np.arange(1, 1501) / 7, np.inf, dtype=np.float64)
    agent = fastrl.load(saved(small_model(PPO, "MlpPolicy", Noise(space)), tmp_path))
    assert np.array_equal(agent.observation_space.low, space.low)
    assert np.array_equal(agent.action_space.high, TORQUES.high)


@pytest.mark.parametrize("policy", ["CnnPolicy", "MlpPolicy"])
@pytest.mark.parametrize("has_env", [False, True])
def test_images_may_have_their_channels_first_or_last(policy, has_env, tmp_path):
    model = small_model(PPO, policy, Noise(PICTURE))
    agent = fastrl.load(saved(model, tmp_path), Noise(PICTURE) if has_env else None)
    for space in (PICTURE, model.observation_space):
        assert_alike(agent, model, observations_of(space))


@pytest.mark.parametrize(
    ("space", "kwargs"),
    [
        (VECTOR, {}),
        (VECTOR, {"enable_critic_lstm": False}),
        (VECTOR, {"enable_critic_lstm": False, "shared_lstm": True}),
        (MIXED, NARROW_CNNS | UNSHARED),
    ],
)
def test_a_recurrent_model_agrees_along_an_episode(space, kwargs, tmp_path):
    policy = "MultiInputLstmPolicy" if space is MIXED else "MlpLstmPolicy"
    model = small_model(RecurrentPPO, policy, Noise(space), kwargs | {"lstm_hidden_size": 5})
    agent = fastrl.load(saved(model, tmp_path), Noise(space))
    ours = theirs = None
    for _ in range(4):
        observation = space.sample()
        if ours is None:
            zeros, inputs = torch.zeros(1, 1, 5), model.policy.obs_to_tensor(observation)[0]
            value = model.policy.predict_values(inputs, (zeros, zeros), torch.ones(1))
            assert_close(agent.value(observation), value.item())
        action, ours = agent.predict(observation, ours)
        expected, theirs = model.predict(observation, theirs, deterministic=True)
        assert_close(action, expected)
    assert agent.learn(8).num_timesteps == 8


class Masked(Noise):
    """Only the action that its observation's mask names is legal."""

    def __init__(self):
        super().__init__(Dict({"action_mask": MultiBinary(3), "x": VECTOR}), THREE)

    def action_masks(self):
        return np.arange(3) == self.steps % 3

    def reset(self, **options):
        return super().reset(**options)[0] | {"action_mask": self.action_masks()}, {}

    def step(self, action):
        assert self.action_masks()[action]
        observation, *rest = super().step(action)
        return observation | {"action_mask": self.action_masks()}, *rest


def test_a_maskable_model_reads_its_mask_and_obeys_it(tmp_path):
    model = small_model(MaskablePPO, "MultiInputPolicy", Masked())
    agent = fastrl.load(saved(model, tmp_path), env := Masked())
    observations = observations_of(env.observation_space)
    masks = observations["action_mask"]
    masks[:, 2] = 1
    expected, _ = model.predict(observations, deterministic=True, action_masks=masks)
    assert np.array_equal(agent.predict(observations)[0], expected)
    agent.learn(8)
    assert env.actions[-8:] == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("space", [VECTOR, Dict({"a": THREE, "b": VECTOR, "c": Box(5, 9, (2, 2))})])
def test_vec_normalize_gives_its_statistics_and_limits(space, tmp_path, caplog):
    keys = ["c"] if isinstance(space, Dict) else None
    options = {"clip_obs": 0.8, "clip_reward": 3, "epsilon": 0.1, "norm_obs_keys": keys}
    envs = VecNormalize(DummyVecEnv([lambda: Noise(space)]), **options)
    model = small_model(PPO, "MultiInputPolicy" if keys else "MlpPolicy", envs).learn(16)
    envs.save(tmp_path / "vec.pkl")
    agent = fastrl.load(saved(model, tmp_path), vec_normalize=tmp_path / "vec.pkl")
    fastrl.load(tmp_path / "model.zip", vec_normalize=False)
    assert not caplog.text
    observations = observations_of(space)
    expected, _ = model.predict(envs.normalize_obs(observations), deterministic=True)
    assert_close(agent.predict(observations)[0], expected)
    assert_close(agent.state_dict()["reward_normalizer.variance"], envs.ret_rms.var + 0.1)
    assert agent.settings["reward_clip"] == 3

    fastrl.load(tmp_path / "model.zip")
    assert "pass that file as vec_normalize" in caplog.text


@pytest.mark.parametrize("normalizes", [False, True])
def test_an_off_policy_model_may_show_that_it_was_normalised(normalizes, tmp_path, caplog):
    envs = DummyVecEnv([lambda: Noise(Box(-np.inf, np.inf, (3,), np.float64))])
    model = small_model(TD3, "MlpPolicy", VecNormalize(envs) if normalizes else envs).learn(4)
    fastrl.load(saved(model, tmp_path))
    assert ("pass that file as vec_normalize" in caplog.text) == normalizes


@pytest.mark.parametrize(
    ("space", "policy", "normalizes"),
    [
        (VECTOR, "MlpPolicy", "inside"),
        (VECTOR, "MlpPolicy", "outside"),
        (PICTURE, "CnnPolicy", None),
        (Dict({"a": Box(0, 1, (2, 2)), "b": PICTURE, "c": VECTOR}), "MultiInputPolicy", None),
    ],
)
def test_a_frame_stack_is_found_from_the_environment(space, policy, normalizes, tmp_path):
    envs = DummyVecEnv([lambda: Noise(space)])
    if normalizes == "inside":
        envs = VecFrameStack(normalizer := VecNormalize(envs), 2)
    elif normalizes == "outside":
        envs = normalizer = VecNormalize(VecFrameStack(envs, 2))
    else:
        envs = VecFrameStack(envs, 2)
    model, statistics = small_model(PPO, policy, envs), None
    if normalizes:
        model.learn(16)
        normalizer.training = False
        normalizer.save(statistics := tmp_path / "vec.pkl")
    agent = fastrl.load(saved(model, tmp_path), Noise(space), vec_normalize=statistics)

    frames, env = [], envs.unwrapped.envs[0]
    env.step = lambda action: (frames[-1], 0.0, False, False, {})
    envs.reset()
    state = None
    for _ in range(2):
        frames.append(space.sample())
        seen = envs.step(np.zeros((1, 2)))[0]
        action, state = agent.predict(frames[-1], state)
    assert_close(action, model.predict(seen, deterministic=True)[0][0])


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Conv2d(3, 1, 18, 18), nn.BatchNorm2d(1), nn.Flatten())

    def forward(self, images):
        return self.layers(images)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_extractor_is_asked_for_and_gets_what_it_got_before(algorithm, tmp_path):
    kwargs = {"features_extractor_class": Extractor}
    model = small_model(algorithm, "CnnPolicy", Noise(PICTURE), kwargs)
    model.policy.set_training_mode(False)
    with pytest.raises(FastRLError, match=r"features_extractor_class Extractor .* encoder="):
        fastrl.load(file := saved(model, tmp_path))
    agent = fastrl.load(file, Noise(PICTURE), encoder=Extractor(PICTURE))
    assert_alike(agent, model, observations_of(PICTURE))
    agent.save(tmp_path / "converted")
    again = fastrl.load(tmp_path / "converted", encoder=Extractor(PICTURE))
    assert_alike(again, model, observations_of(PICTURE))


def test_what_is_code_or_missing_is_named(tmp_path):
    class Wide(ActorCriticPolicy):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options, activation_fn=nn.ReLU)

    model = small_model(PPO, Wide, Noise())
    with pytest.raises(FastRLError, match=r"policy class .*Wide is code.* as activation"):
        fastrl.load(file := saved(model, tmp_path))
    assert_alike(fastrl.load(file, activation="relu"), model, observations_of(VECTOR))

    for model, name in [
        (
            small_model(PPO, "MlpPolicy", Noise(), {"activation_fn": nn.Mish}),
            "activation_fn .*Mish",
        ),
        (
            small_model(RecurrentPPO, "MlpLstmPolicy", Noise(), {"n_lstm_layers": 2}),
            "n_lstm_layers",
        ),
        (small_model(PPO, "MlpPolicy", Noise(VECTOR, Discrete(2, start=1))), "start at 0"),
    ]:
        with pytest.raises(FastRLError, match=name):
            fastrl.load(saved(model, tmp_path))


def test_a_schedule_that_is_code_is_asked_for_only_to_train(tmp_path):
    model = small_model(PPO, "MlpPolicy", Noise(), learning_rate=lambda left: left / 100)
    agent = fastrl.load(file := saved(model, tmp_path), Noise())
    assert_alike(agent, model, observations_of(VECTOR))
    with pytest.raises(FastRLError, match="learning_rate="):
        agent.learn(8)
    assert next(fastrl.load(file, Noise(), learning_rate=0.25).iterate(8))["learning_rate"] == 0.25


def settings_of(model, folder):
    return dict(fastrl.load(saved(model, folder)).settings)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_the_hyperparameters_carry_over(tmp_path, caplog):
    given = {"gamma": 0.9, "ent_coef": 0.02, "target_kl": 0.3, "n_steps": 16, "clip_range_vf": 0.4}
    model = small_model(PPO, "MlpPolicy", Noise(), **given)
    model.learning_rate = utils.LinearSchedule(0.1, 0.01, 1)
    model.clip_range = utils.get_schedule_fn(0.15)  # Older releases stored this.
    found = settings_of(model, tmp_path)
    assert found.items() >= (given | {"clip_range": 0.15, "n_envs": 1}).items()
    assert str(found["learning_rate"]) == "lin_0.1_0.01"

    given = {"tau": 0.1, "train_freq": (2, "episode"), "gradient_steps": -1, "policy_delay": 3}
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3), theta=0.2)
    optimizer = {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}}
    model = small_model(TD3, "MlpPolicy", Noise(), optimizer, action_noise=noise, **given)
    given |= {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.3, "noise_theta": 0.2}
    assert settings_of(model, tmp_path).items() >= (given | {"weight_decay": 0.5}).items()
    assert not caplog.text

    model = small_model(PPO, "MlpPolicy", Noise(), {"optimizer_class": torch.optim.SGD})
    settings_of(model, tmp_path)
    assert "Adam in place of the optimizer_class SGD" in caplog.text


class Goals(Noise):
    def __init__(self):
        super().__init__(
            Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), VECTOR))
        )

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


def test_a_model_with_hindsight_replay_keeps_it(tmp_path):
    her = {"goal_selection_strategy": GoalSelectionStrategy.EPISODE, "n_sampled_goal": 2}
    buffer = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": her}
    model = small_model(SAC, "MultiInputPolicy", Goals(), **buffer).learn(12)
    assert settings_of(model, tmp_path).items() >= {"her": "episode", "n_sampled_goal": 2}.items()
    agent = fastrl.load(tmp_path / "model.zip", Goals())
    assert_alike(agent, model, observations_of(agent.observation_space))
    assert agent.learn(16).num_timesteps == 28


def test_the_state_of_training_carries_over(tmp_path):
    def state_after_loading(model):
        return internals_of(fastrl.load(saved(model.learn(16), tmp_path))).state_copy()[1]

    ours = state_after_loading(sac := small_model(SAC, "MlpPolicy", Noise()))
    adam = sac.critic.optimizer.state[sac.critic.qf1[2].weight]
    expected = {
        "twin1.target.critic.layers.1.weight": sac.critic_target.qf1[2].weight,
        "twin1.critic_optimizer.square.critic.layers.1.weight": adam["exp_avg_sq"],
        "twin1.critic_optimizer.steps": adam["step"],
        "optimizer.mean.actor.layers.2.bias": sac.actor.optimizer.state[sac.actor.mu.bias][
            "exp_avg"
        ],
        "temperature.log": sac.log_ent_coef,
    }
    for name, tensor in expected.items():
        assert np.array_equal(ours[f"algorithm.{name}"], tensor.detach())

    ours = state_after_loading(a2c := small_model(A2C, "CnnPolicy", Noise(PICTURE), NARROW_CNN))
    squares = a2c.policy.optimizer.state[a2c.policy.value_net.weight]["square_avg"]
    assert ours["algorithm.optimizer.square.critic.layers.2.weight"].equal(squares)

    ours = state_after_loading(dqn := small_model(DQN, "MlpPolicy", Noise(VECTOR, THREE)))
    assert ours["algorithm.target.actor.layers.0.bias"].equal(dqn.q_net_target.q_net[0].bias)
    assert ours["algorithm.exploration_rate"] == dqn.exploration_rate


def test_a_loaded_model_can_be_copied(tmp_path):
    model = small_model(PPO, "CnnPolicy", Noise(PICTURE), NARROW_CNN)
    twin = copy.deepcopy(fastrl.load(saved(model, tmp_path)))
    assert_alike(twin, model, observations_of(PICTURE))
