"""Scripts in the manner of Stable-Baselines3's documented examples. Each runs on both libraries."""

import io
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import HParam, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac import MlpPolicy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from support.sb3_scripts import SMALL, EachStep, Tables, Walk, small, walk_for

IMAGE = spaces.Box(0, 255, (36, 40, 1), np.uint8)


def test_getting_started_with_an_id(library):
    model = library.A2C("MlpPolicy", "CartPole-v1").learn(20)
    envs = model.get_env()
    observations, _, _, infos = envs.step(model.predict(envs.reset(), deterministic=True)[0])
    assert observations.shape == (1, 4) and len(infos) == 1 and model.num_timesteps == 20
    assert envs.render_mode == "rgb_array"
    assert evaluate_policy(model, envs, n_eval_episodes=1)[0] >= 8


@pytest.mark.parametrize("name", SMALL)
def test_train_save_load_and_train_on(library, name):
    model = small(library, name, gamma=0.9).learn(32)
    model.save("folder/model")
    observation = model.observation_space.sample()
    action, _ = model.predict(observation, deterministic=True)
    assert isinstance(action, np.ndarray) and action in model.action_space
    assert len({model.predict(observation)[0].tobytes() for _ in range(60)}) > 1 or name in (
        *("DDPG", "TD3", "DQN", "QRDQN"),
    )

    loaded = getattr(library, name).load("folder/model")
    assert Path("folder/model.zip").is_file() and loaded.get_env() is None
    assert (loaded.gamma, loaded.num_timesteps, loaded.policy_kwargs["net_arch"]) == (0.9, 32, [8])
    np.testing.assert_array_equal(loaded.predict(observation, deterministic=True)[0], action)
    loaded.set_env(walk_for(name))
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 48
    assert loaded.learn(16).num_timesteps == 16


def test_loading_with_other_environments_and_arguments(library):
    file = io.BytesIO()
    small(library, "PPO", learning_rate=lambda remaining: 1e-3 * remaining).save(file)
    file.seek(0)
    model = library.PPO.load(file, make_vec_env(Walk, 2), custom_objects={"n_steps": 8}, gamma=0.5)
    assert (model.n_envs, model.gamma, model.learn(1).num_timesteps) == (2, 0.5, 16)
    assert model.lr_schedule(0.3337) == pytest.approx(3.337e-4)
    with pytest.raises(FileNotFoundError):
        library.PPO.load("missing")


def test_episodes_go_on_unless_the_count_is_reset(library):
    model = small(library, "A2C", env := Walk(), n_steps=3).learn(3)
    model.learn(3, reset_num_timesteps=False)
    assert (env.resets, env.steps) == (1, 6)
    model.learn(3)
    assert (env.resets, env.steps) == (2, 3)


def test_a_seed_repeats_a_run(library):
    def weights(seed):
        return small(library, "PPO", seed=seed).learn(16).policy.parameters_to_vector().tobytes()

    assert weights(1) == weights(1) != weights(2)
    assert weights(None) != weights(None)


@pytest.mark.slow
def test_environments_in_processes(library):
    envs = vec_env.SubprocVecEnv([lambda: gymnasium.make("CartPole-v1")] * 2, "fork")
    model = small(library, "PPO", vec_env.VecMonitor(envs, "log/envs"), n_steps=64).learn(128)
    envs.close()
    lengths = np.loadtxt("log/envs.monitor.csv", delimiter=",", skiprows=2)[:, 1]
    assert [episode["l"] for episode in model.ep_info_buffer] == lengths.tolist()


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_vec_normalize_with_evaluations_and_checkpoints(library, name):
    def make():
        return vec_env.VecNormalize(make_vec_env(Walk, 2), clip_obs=5)

    envs, eval_envs = make(), make()
    model = small(library, name, envs)
    evaluations = callbacks.EvalCallback(
        eval_envs, eval_freq=12, n_eval_episodes=2, best_model_save_path="best", log_path="best"
    )
    checkpoints = callbacks.CheckpointCallback(
        20, "saved", save_replay_buffer=True, save_vecnormalize=True
    )
    model.learn(64, [evaluations, checkpoints])
    assert model.get_vec_normalize_env() is envs and envs.obs_rms.count == pytest.approx(66, 1e-3)
    assert list(np.load("best/evaluations.npz")["timesteps"]) == [24, 48]
    assert getattr(library, name).load("best/best_model").num_timesteps in (24, 48)

    envs = vec_env.VecNormalize.load("saved/rl_model_vecnormalize_40_steps.pkl", make().venv)
    loaded = getattr(library, name).load("saved/rl_model_40_steps", envs)
    if name == "SAC":
        loaded.load_replay_buffer("saved/rl_model_replay_buffer_40_steps")
        assert 16 <= loaded.replay_buffer.size() <= 20
        assert loaded.replay_buffer.sample(64).observations.abs().max() > 5  # They are raw.
    assert loaded.learn(32, reset_num_timesteps=False).num_timesteps == 72


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_callbacks_stop_training(library, name):
    model = small(library, name)
    assert model.learn(1000, callbacks.StopTrainingOnMaxEpisodes(3)).num_timesteps == 30
    enough = callbacks.StopTrainingOnRewardThreshold(-1000)
    evaluations = callbacks.EvalCallback(Monitor(walk_for(name)), enough, eval_freq=7)
    assert model.learn(1000, evaluations).num_timesteps == 7
    assert model.learn(1000, lambda variables, _: not variables["dones"][0]).num_timesteps == 10
    assert model.learn(16).num_timesteps == 16


def test_a_callback_sees_every_step_of_an_id(library):
    lengths = []
    count = EachStep(
        lambda c: lengths.extend(i["episode"]["l"] for i in c.locals["infos"][:1] if "episode" in i)
    )
    model = small(library, "DQN", "CartPole-v1").learn(16).learn(80, count)
    assert count.n_calls == 80 and lengths == [episode["l"] for episode in model.ep_info_buffer]


def test_the_locals_of_an_on_policy_step(library):
    def check(callback):
        seen, policy = callback.locals, callback.model.policy
        actions = torch.as_tensor(seen["actions"])
        values, log_probs, _ = policy.evaluate_actions(seen["obs_tensor"], actions)
        torch.testing.assert_close((seen["values"], seen["log_probs"]), (values, log_probs))
        np.testing.assert_array_equal(seen["clipped_actions"], seen["actions"].clip(-2, 2))
        np.testing.assert_allclose(seen["rewards"], seen["clipped_actions"].sum(1), atol=1e-6)
        assert seen["total_timesteps"] == 32 and seen["self"] is callback.model
        assert seen["n_steps"] == callback.n_calls - 1 and seen["new_obs"].shape == (2, 3)

    model = small(library, "PPO", make_vec_env(Walk, 2), policy_kwargs={"log_std_init": 1})
    assert model.learn(32, EachStep(check)).num_timesteps == 32


def test_the_rollout_buffer_at_the_end_of_a_rollout(library):
    class Compare(callbacks.BaseCallback):
        def _on_rollout_start(self):
            self.steps = []

        def _on_step(self):
            names = ("obs_tensor", "actions", "log_probs")
            self.steps.append([np.array(self.locals[name].tolist()) for name in names])
            return True

        def _on_rollout_end(self):
            buffer = self.model.rollout_buffer
            assert buffer is self.locals["rollout_buffer"] and buffer.full
            stored = buffer.observations, buffer.actions, buffer.log_probs
            for array, rows in zip(stored, zip(*self.steps, strict=True), strict=True):
                np.testing.assert_allclose(array, rows)
            np.testing.assert_allclose(buffer.rewards[0], buffer.actions[0].clip(-2, 2).sum(1))
            starts.extend(np.flatnonzero(buffer.episode_starts[:, 1]))

    starts, model = [], small(library, "PPO", make_vec_env(Walk, 2))
    model.learn(32, Compare()).learn(32, Compare(), reset_num_timesteps=False)
    assert starts == [0, 10, 4, 14]


def test_a_callback_changes_the_rewards_and_the_hyperparameters(library):
    def change(callback):
        callback.locals["rewards"][:] = 7
        callback.model.lr_schedule = lambda _: 0.0

    model = small(library, "SAC")
    before = model.policy.actor.mu.weight.clone()
    model.lr_schedule = lambda _: 0.0
    model.learn(32, EachStep(change))
    assert (model.replay_buffer.sample(8).rewards == 7).all()
    assert model.policy.actor.mu.weight.equal(before)


def test_the_table_and_tensorboard(library, capsys):
    def record(callback):
        callback.logger.record("mine/calls", callback.n_calls)
        if callback.n_calls == 1:
            summary = HParam({"gamma": callback.model.gamma}, {"train/loss": 0.0})
            callback.logger.record("hparams", summary, exclude=("stdout", "log", "json", "csv"))

    model = small(library, "PPO", verbose=1, tensorboard_log="board")
    model.learn(32, EachStep(record), tb_log_name="run", progress_bar=True)
    model.learn(16, tb_log_name="run", reset_num_timesteps=False).learn(16)
    printed = capsys.readouterr().out
    assert all(f"|    {name} " in printed for name in ("ep_rew_mean", "fps", "approx_kl", "calls"))
    assert sorted(path.name for path in Path("board").iterdir()) == ["PPO_1", "run_1"]
    events = EventAccumulator("board/run_1").Reload()
    assert [event.step for event in events.Scalars("rollout/ep_rew_mean")] == [16, 32, 48]
    assert [event.value for event in events.Scalars("mine/calls")] == [16, 32]

    model.set_logger(configure("logs", ["csv"]))
    model.learn(16)
    assert "time/total_timesteps" in Path("logs/progress.csv").read_text()


def test_masked_actions(library):
    env = walk_for("MaskablePPO")
    model = small(library, "MaskablePPO", env)
    model.learn(32, MaskableEvalCallback(Monitor(env := walk_for("MaskablePPO")), eval_freq=16))
    assert min(model.get_env().get_attr("actions")[0]) == 1 <= min(env.actions)
    assert evaluate_masked(model, Monitor(env), n_eval_episodes=1)[0] >= 10
    assert model.predict(env.reset()[0], action_masks=np.array([True, False, False]))[0] == 0
    model.learn(32, use_masking=False)
    assert min(model.get_env().get_attr("actions")[0]) == 0
    with pytest.raises(ValueError, match="mask"):
        library.MaskablePPO("MlpPolicy", "CartPole-v1").learn(1)


def test_a_recurrent_policy_carries_its_state(library):
    model = small(library, "RecurrentPPO", make_vec_env(Walk, 2)).learn(32)
    observations, starts = model.get_env().reset() / 50, np.array([True, False])
    first, state = model.predict(observations, deterministic=True)
    second, _ = model.predict(observations, state, starts, deterministic=True)
    assert (first == second).all(1).tolist() == [True, False]


@pytest.mark.parametrize("name", ["A2C", "DQN"])
def test_stacked_images(library, name):
    envs = make_vec_env(lambda: Walk(spaces.Discrete(3), IMAGE))
    model = small(library, name, stacked := vec_env.VecFrameStack(envs, 2), "Cnn").learn(24)
    assert model.observation_space.shape == (2, 36, 40)
    assert model.predict(stacked.reset())[0].shape == (1,)  # These have their channels last.


class Mixed(BaseFeaturesExtractor):
    def __init__(self, observation_space, width):
        super().__init__(observation_space, width + 2)
        self.image = nn.Sequential(nn.Conv2d(1, width, 36), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, observations):
        assert observations["image"].max() <= 1
        return torch.cat([self.image(observations["image"]), observations["vector"]], 1)


@pytest.mark.parametrize("name", ["PPO", "TD3"])
def test_a_features_extractor(library, name):
    env = Walk(observations=spaces.Dict(image=IMAGE, vector=spaces.Box(-1, 1, (2,))))
    options = {"features_extractor_class": Mixed, "features_extractor_kwargs": {"width": 3}}
    model = small(library, name, env, "MultiInput", options)
    extractor = (model.policy if name == "PPO" else model.actor).features_extractor
    before = extractor.image[0].weight.clone()
    model.learn(32).save("model")
    assert isinstance(extractor, Mixed) and not extractor.image[0].weight.equal(before)
    observation, loaded = env.reset()[0], getattr(library, name).load("model")
    actions = [one.predict(observation, deterministic=True)[0] for one in (model, loaded)]
    np.testing.assert_array_equal(*actions)


class Push(ActionNoise):
    def __call__(self):
        return np.array([5.0, -5.0])


@pytest.mark.parametrize("n_envs", [1, 2])
def test_action_noise_of_any_kind(library, n_envs):
    model = small(library, "TD3", make_vec_env(Walk, n_envs), action_noise=Push()).learn(32)
    assert (np.array(model.get_env().get_attr("actions")) == [2, -2]).all()
    assert (model.replay_buffer.sample(8).actions == torch.tensor([1, -1])).all()


@pytest.mark.parametrize("sigma", [[0.1, 0.1], [0.2, 0.0]])
def test_normal_action_noise_outlives_a_file(library, sigma):
    noise, still = NormalActionNoise(np.zeros(2), np.array(sigma)), spaces.Box(0, 0, (3,))
    arguments = {"action_noise": noise, "learning_starts": 0, "train_freq": 200}
    small(library, "DDPG", Walk(observations=still), **arguments).save("model")
    library.DDPG.load("model", env := Walk(observations=still)).learn(200)
    np.testing.assert_allclose(np.std(env.actions, 0) / 2, sigma, rtol=0.2, atol=1e-6)


class Reach(gymnasium.Env):
    goal = spaces.Box(-1, 1, (1,))
    action_space = goal
    observation_space = spaces.Dict(observation=goal, achieved_goal=goal, desired_goal=goal)
    batches = ()

    def reset(self, *, seed=None, options=None):
        self.state = self.observation_space.sample()
        return self.state, {}

    def step(self, action):
        self.state = {**self.state, "achieved_goal": action}
        reward = self.compute_reward(action, self.state["desired_goal"], {})
        return self.state, float(reward), False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.batches = {*self.batches, len(achieved_goal)}
        return -np.abs(achieved_goal - desired_goal).sum(-1)


def test_hindsight_replay(library):
    env = gymnasium.wrappers.TimeLimit(Reach(), 4)
    options = {"n_sampled_goal": 3, "goal_selection_strategy": "final"}
    her = {"replay_buffer_class": library.HerReplayBuffer, "replay_buffer_kwargs": options}
    small(library, "SAC", env, "MultiInput", **her).learn(32).save("model")
    assert 6 in env.unwrapped.batches  # Three quarters of a minibatch are relabelled.
    assert library.SAC.load("model", env).learn(32).replay_buffer.size() == 32


@pytest.mark.parametrize("handles", [True, False])
def test_time_limits_in_the_replay_buffer(library, handles):
    options = {"handle_timeout_termination": handles}
    model = small(library, "DQN", replay_buffer_kwargs=options).learn(16)
    assert model.replay_buffer.sample(200).dones.any() != handles


def test_the_policy_and_the_replay_buffer_in_files_of_their_own(library):
    model = small(library, "SAC").learn(24)
    model.save("model")
    model.save_replay_buffer("buffer")
    model.policy.save("policy")
    loaded = library.SAC.load("model")
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer("buffer")
    step = np.zeros((1, 3)), np.ones((1, 3)), np.ones((1, 2)), np.ones(1), np.ones(1), [{}]
    loaded.replay_buffer.add(*step)
    assert (loaded.replay_buffer.size(), loaded.replay_buffer.pos) == (25, 25)
    loaded.set_env(Walk())
    assert loaded.learn(8).replay_buffer.size() == 33
    loaded.replay_buffer.reset()
    assert loaded.replay_buffer.size() == 0

    observation = np.ones(3, np.float32)
    policies = MlpPolicy.load("policy"), model.policy, model
    actions = [policy.predict(observation, deterministic=True)[0] for policy in policies]
    np.testing.assert_allclose(actions[:2], actions[1:], atol=1e-6)


def test_evolving_and_cloning_through_the_policy(library):
    model, observation = small(library, "A2C", Walk(spaces.Discrete(3))), np.ones(3, np.float32)
    for wanted in (2, 1):
        bias = {"action_net.bias": 5 * torch.eye(3)[wanted]}
        model.policy.load_state_dict(bias, strict=False)
        assert model.predict(observation, deterministic=True)[0] == wanted
    model.save("model")

    optimizer = torch.optim.SGD(model.policy.parameters(), 10)
    batch, _ = model.policy.obs_to_tensor(observation)
    (-model.policy.evaluate_actions(batch, torch.tensor([0]))[1].mean()).backward()
    optimizer.step()
    assert model.policy.get_distribution(batch).distribution.probs[0, 0] > 0.9
    assert model.predict(observation, deterministic=True)[0] == 0
    model.set_parameters("model")
    assert model.predict(observation, deterministic=True)[0] == 1


def test_a_schedule_spans_the_calls_that_share_a_count(library):
    model = small(library, "DQN", exploration_fraction=1, exploration_final_eps=0, train_freq=1)
    tables = Tables(model.learn(50))
    model.learn(50, reset_num_timesteps=False, log_interval=1)
    rates = {row["step"]: row["rollout/exploration_rate"] for row in tables.rows}
    assert rates == pytest.approx({step: 1 - step / 100 for step in range(60, 101, 10)}, abs=0.011)
