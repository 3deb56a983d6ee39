"""The commands open a Stable-Baselines3 model, together with its `VecNormalize` file."""

import json
import zipfile

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import fastrl
from fastrl._training.checkpoint.archive import CHECKPOINT_MEMBER

from support.commands import fastrl_command, refusal, train
from support.sb3_models import Noise, assert_alike, assert_close, observations_of, small_model

pytestmark = pytest.mark.usefixtures("one_thread", "scratch_folder")
OPEN = "model.zip --vec-normalize vec.pkl"


@pytest.fixture
def trained(scratch_folder):
    """Returns the model, and the wrapper with its statistics."""
    envs = VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0), clip_obs=2)
    model = small_model(PPO, "MlpPolicy", envs, gamma=0.9).learn(64)
    model.save("model.zip")
    envs.save("vec.pkl")
    return model, envs


def assert_acts_like(agent, model, envs):
    observations = observations_of(envs.observation_space)
    expected, _ = model.predict(envs.normalize_obs(observations), deterministic=True)
    assert_close(agent.predict(observations)[0], expected)


def test_eval_play_and_export_open_it(trained, capsys):
    assert "pass --env" in refusal(f"eval {OPEN}", capsys)
    episodes = "--env Pendulum-v1 --episodes 1 --max-episode-steps 5"
    assert fastrl_command(f"eval {OPEN} {episodes} --json") == 0
    result = json.loads(capsys.readouterr().out)
    agent = fastrl.load("model", vec_normalize="vec.pkl")
    expected = fastrl.evaluate(agent, "Pendulum-v1", 1, seed=0, max_episode_steps=5)
    assert (result["timesteps"], result["mean"]) == (64, pytest.approx(expected.mean))

    assert fastrl_command(f"play {OPEN} {episodes} --video model.gif") == 0
    assert f"return {expected.mean:.1f}" in capsys.readouterr().out
    assert fastrl_command(f"export {OPEN} -o model.npz") == 0
    assert_close(np.load("model.npz")["weights/obs_normalizer.mean"], trained[1].obs_rms.mean)


def test_a_run_starts_from_it(trained, capsys):
    flags = "--total-timesteps 16 --eval-episodes 0 --learning-rate 0 --run-dir run"
    assert "pass --env" in refusal(f"train --init-from {OPEN} {flags}", capsys)
    assert "init_from" in refusal(f"train --env Pendulum-v1 --vec-normalize v {flags}", capsys)
    assert train(f"--init-from {OPEN} --env Pendulum-v1 {flags}") == 0
    agent, (model, envs) = fastrl.load("run"), trained
    assert agent.settings.items() >= {"gamma": 0.9, "n_envs": 2, "clip_obs": 2}.items()
    weights = agent.state_dict()
    assert weights["actor.layers.2.weight"].equal(model.policy.action_net.weight)
    assert weights["obs_normalizer.count"] == pytest.approx(envs.obs_rms.count + 16)


def test_a_zipped_checkpoint_takes_the_statistics_too(trained):
    fastrl.load("model.zip", vec_normalize=False).save("checkpoint")
    with zipfile.ZipFile("ours.zip", "w") as archive:
        archive.write("checkpoint", CHECKPOINT_MEMBER)
    assert_acts_like(fastrl.load("ours.zip", vec_normalize="vec.pkl"), *trained)


@pytest.mark.slow
def test_an_atari_model_gets_the_standard_preprocessing():
    screens = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    kwargs = {"features_extractor_kwargs": {"features_dim": 8}}
    model = small_model(DQN, "CnnPolicy", Noise(screens, gymnasium.spaces.Discrete(6)), kwargs)
    model.save("pong.zip")
    agent = fastrl.load("pong.zip", "ale_py:ALE/Pong-v5")
    assert (agent.settings["frame_stack"], agent.settings["reward_clip"]) == (4, 1)
    frames = observations_of(agent.observation_space)
    assert_alike(agent, model, frames, np.stack([frames] * 4, 1))
