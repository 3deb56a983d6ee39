"""What only fastrl.sb3 does: native ids, files without pickle, refusals, and going without SB3."""

import copy
import json
import pickle
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._cli.main import main
from fastrl.sb3 import PPO, SAC

from support.sb3_scripts import OURS, THEIRS, EachStep, Tables, Walk, small


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_with_an_id_it_is_the_native_agent(name):
    model = small(OURS, name, "CartPole-v1")
    tables, agent = Tables(model), getattr(fastrl, name)("CartPole-v1", **model.agent.settings)
    ended = []

    class Ends(fastrl.Callback):
        def on_episode_end(self, run, episode):
            ended.append(episode.length)

    model.learn(160, Ends(), log_interval=1)
    assert model.agent.backend["collector"] == "fused"
    torch.testing.assert_close(
        model.agent.state_dict(), agent.learn(160).state_dict(), atol=0, rtol=0
    )
    assert [episode["l"] for episode in model.ep_info_buffer] == ended
    assert tables.rows[-1]["rollout/ep_len_mean"] == pytest.approx(np.mean(ended))
    if name == "DQN":
        assert [row["step"] for row in tables.rows] == np.cumsum(ended).tolist()


def test_leaving_the_native_environment_is_announced_and_honoured(caplog):
    model = small(OURS, "SAC", "Pendulum-v1").learn(24)
    model.get_env().envs[0].unwrapped.max_speed = 0.0
    assert not caplog.messages
    model.learn(8, reset_num_timesteps=False)
    assert len(caplog.messages) == 1 and "get_env() has handed that out" in caplog.text
    assert model._last_obs[0, 2] == 0 and model.replay_buffer.size() == 32
    model.set_env("Pendulum-v1")
    assert model.learn(8).agent.backend["collector"] == "fused"


def test_simple_noise_stays_in_the_compiled_loop():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5), theta=0.2)
    agent = small(OURS, "DDPG", "Pendulum-v1", action_noise=noise).learn(8).agent
    assert agent.backend["collector"] == "fused"
    assert (agent.settings["noise_std"], agent.settings["noise_theta"]) == (0.5, 0.2)


def test_a_saved_model_has_no_pickle_and_fastrl_opens_it(capsys, caplog):
    model = small(OURS, "PPO", "CartPole-v1")
    model.notes, model.lock = {"best": np.float32(1.5)}, object()
    model.learn(16).save("model")
    assert "the attribute lock is not saved" in caplog.text
    assert zipfile.ZipFile("model.zip").namelist() == ["fastrl.safetensors", "arguments.json"]
    torch.testing.assert_close(fastrl.load("model.zip").state_dict(), model.agent.state_dict())
    assert main(["eval", "model.zip", "--episodes", "1"]) == 0
    assert PPO.load("model").notes == {"best": 1.5}
    assert PPO.load("model", "CartPole-v1").learn(16).agent.backend["collector"] == "fused"


def test_assignments_reach_the_agent():
    model = small(OURS, "PPO").learn(16)
    weights = model.agent.state_dict()
    model.ent_coef, model.n_steps, model.clip_range = 0.5, 32, 0.1
    torch.testing.assert_close(model.agent.state_dict(), weights)
    tables = Tables(model)
    model.learn(64, EachStep(lambda callback: setattr(callback.model, "learning_rate", 0.125)))
    assert [row["step"] for row in tables.rows] == [32, 64] and model.clip_range(1) == 0.1
    assert (tables.rows[1]["train/clip_range"], model.agent.settings["ent_coef"]) == (0.1, 0.5)
    assert tables.rows[1]["train/learning_rate"] == 0.125


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    model = small(OURS, "PPO").learn(16)
    weights, policy, twin = model.agent.state_dict(), duplicate(model.policy), duplicate(model)
    twin.learn(16)
    policy.action_net.bias.detach().fill_(9)
    assert (policy.predict(np.ones(3), deterministic=True)[0] == 2).all()
    torch.testing.assert_close(model.agent.state_dict(), weights)
    assert len(model.get_env().envs[0].unwrapped.actions) == 16


class OwnPolicy(ActorCriticPolicy):
    pass


class OwnUpdate(PPO):
    def train(self):
        pass


class ReLU(nn.Tanh):
    pass


def ppo(**arguments):
    return small(OURS, "PPO", **arguments)


def in_a_callback(function):
    return ppo().learn(16, EachStep(function))


def flattened_goal():
    return Walk(observations=spaces.Dict(goal=spaces.Discrete(2)))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: PPO("CartPole-v1", "MlpPolicy"), "policy must be MlpPolicy"),
        (lambda: PPO("MlpLstmPolicy", Walk()), "policy must be MlpPolicy"),
        (lambda: PPO(OwnPolicy, Walk()), "OwnPolicy"),
        (lambda: OwnUpdate("MlpPolicy", Walk()), "OwnUpdate.train"),
        (lambda: PPO("MlpPolicy", None), "env must be"),
        (lambda: PPO("MlpPolicy", gymnasium.make_vec("CartPole-v1")), "env must be"),
        (lambda: PPO("MlpPolicy", flattened_goal()), "MultiInputPolicy"),
        (lambda: PPO("CnnPolicy", Walk()), "NatureCNN needs uint8 images"),
        (lambda: PPO("MlpPolicy", Walk(), policy_kwargs=[64]), "policy_kwargs must be"),
        (lambda: ppo(_init_setup_model=False), "_init_setup_model"),
        (lambda: ppo(seed=-1), "seed"),
        (lambda: ppo(tensorboard_log=3), "tensorboard_log"),
        (lambda: ppo(gamma=2), "gamma"),
        (lambda: ppo(rollout_buffer_class=Walk), "rollout_buffer_class"),
        (lambda: ppo(policy_kwargs={"activation_fn": ReLU}), "activation_fn"),
        (lambda: ppo(policy_kwargs={"optimizer_class": torch.optim.SGD}), "optimizer_class"),
        (lambda: ppo(policy_kwargs={"squash_output": True}), "squash_output"),
        (lambda: ppo(policy_kwargs={"features_extractor_kwargs": {"x": 1}}), "'x'"),
        (lambda: small(OURS, "RecurrentPPO", policy_kwargs={"n_lstm_layers": 2}), "n_lstm_layers"),
        (lambda: small(OURS, "SAC", replay_buffer_class=NStepReplayBuffer), "replay_buffer_class"),
        (lambda: small(OURS, "SAC", action_noise=0.1), "action_noise"),
        (lambda: small(OURS, "SAC", VecFrameStack(VecNormalize(make_vec_env(Walk)), 2)), "outer"),
        (lambda: small(OURS, "DQN", Walk()), "Discrete actions"),
        (lambda: ppo().learn(-1), "total_timesteps"),
        (lambda: ppo().learn(16, EachStep), "not the class EachStep"),
        (lambda: ppo().learn(16, log_interval=0), "log_interval"),
        (lambda: ppo().predict(Walk().reset()), "the observation alone"),
        (lambda: ppo().set_env(flattened_goal()), "observation space"),
        (lambda: ppo().set_parameters({"value": {}}), "'value'"),
        (lambda: ppo().save("model", include=["env"]), "include cannot have env"),
        (lambda: ppo().rollout_buffer, "no attribute 'rollout_buffer'"),
        (lambda: setattr(ppo(), "policy", None), "policy cannot be replaced"),
        (lambda: in_a_callback(lambda c: c.locals["idx"]), "no 'idx'"),
        (lambda: in_a_callback(lambda c: setattr(c.model, "n_steps", 8)), "n_steps cannot"),
        (lambda: in_a_callback(lambda c: c.model.set_env(Walk())), "set_env cannot"),
        (lambda: in_a_callback(lambda c: c.model.learn(1)), "learn cannot"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(call, name):
    with pytest.raises(FastRLError, match=name):
        call()


def test_what_a_file_cannot_hold_is_asked_for():
    arguments = {"action_noise": lambda: np.zeros(2), "learning_rate": lambda left: 1e-4 / left}
    small(OURS, "SAC", **arguments).save("model")
    with pytest.raises(FastRLError, match="has no environment"):
        SAC.load("model").learn(8)
    with pytest.raises(FastRLError, match="code of learning_rate and action_noise"):
        SAC.load("model", Walk()).learn(8)
    assert SAC.load("model", Walk(), **arguments).learn(8).num_timesteps == 8
    with pytest.raises(FastRLError, match="holds a SAC, which PPO cannot load"):
        PPO.load("model")


@pytest.mark.parametrize("saver", [OURS, THEIRS], ids=["fastrl", "sb3"])
def test_an_extractor_is_found_only_among_the_classes_that_are_defined(saver):
    class Scaled(BaseFeaturesExtractor):
        def __init__(self, space, function=torch.sin):
            super().__init__(space, 2)
            self.layer, self.function = nn.Linear(3, 2), function

        def forward(self, x):
            return self.function(self.layer(x))

    options = {"features_extractor_class": Scaled}
    small(saver, "PPO", policy_kwargs=options).save("plain")
    assert isinstance(PPO.load("plain").policy.features_extractor, Scaled)
    options["features_extractor_kwargs"] = {"function": lambda x: x.cos()}
    small(saver, "PPO", policy_kwargs=options).save("model")
    with pytest.raises(FastRLError, match="cannot recover features_extractor_kwargs"):
        PPO.load("model")
    Scaled.__name__ = "Renamed"
    with pytest.raises(FastRLError, match=r"features_extractor_class \(.*Scaled\)"):
        PPO.load("plain")
    assert isinstance(PPO.load("model", policy_kwargs=options).policy.features_extractor, Scaled)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: "{",
        lambda _: "[" * 100_000,
        lambda found: json.dumps({**found, "attributes": []}),
        lambda found: json.dumps(
            {**found, "attributes": found["attributes"] | {"_n_updates": "x"}}
        ),
        lambda found: json.dumps({**found, "policy_kind": "Other"}),
        lambda found: json.dumps({**found, "schedules": {"gamma": [1]}}),
    ],
)
def test_damaged_arguments_are_refused(damage):
    ppo().save("model")
    with zipfile.ZipFile("model.zip") as whole, zipfile.ZipFile("damaged.zip", "w") as damaged:
        damaged.writestr("fastrl.safetensors", whole.read("fastrl.safetensors"))
        damaged.writestr("arguments.json", damage(json.loads(whole.read("arguments.json"))))
    with pytest.raises(FastRLError, match=r"damaged\.zip"):
        PPO.load("damaged")


def test_a_pickled_replay_buffer_is_refused():
    small(THEIRS, "SAC").save_replay_buffer("buffer")
    with pytest.raises(FastRLError, match="is a pickle"):
        small(OURS, "SAC").load_replay_buffer("buffer")


WITHOUT_SB3 = """
import sys
import gymnasium, numpy as np
from fastrl.sb3 import DQN, PPO

model = PPO("MlpPolicy", gymnasium.make("CartPole-v1"), n_steps=64, n_epochs=1, verbose=1, seed=0)
model.learn(128, lambda variables, _: len(variables["infos"]) == 1).save("model")
envs = PPO.load("model", "CartPole-v1").get_env()
observations, rewards, dones, infos = envs.step(model.predict(envs.reset())[0])
assert observations.shape == (1, 4) and rewards.tolist() == [1] and not dones[0]
assert envs.render("human") is None and envs.render().shape == (400, 600, 3)

def drawn(_):
    return np.zeros((36, 40, 3), np.uint8)

images = gymnasium.spaces.Box(0, 255, (36, 40, 3), np.uint8)
env = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), drawn, images)
other = DQN("CnnPolicy", env, buffer_size=99, tensorboard_log="board").learn(60, log_interval=1)
assert other.observation_space.shape == (3, 36, 40) and other.predict(drawn(0))[0] in (0, 1)
assert other.logger.get_dir().endswith("DQN_1")
assert not [name for name in sys.modules if name.startswith(("stable_baselines3", "sb3_"))]

from stable_baselines3.common.evaluation import evaluate_policy
assert evaluate_policy(model, model.get_env(), 1)[0] >= 8
assert model.learn(64, reset_num_timesteps=False).num_timesteps == 192
"""


@pytest.mark.slow
def test_it_works_without_importing_stable_baselines3(scratch_folder, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    done = subprocess.run([sys.executable, "-c", WITHOUT_SB3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line in ("| rollout/ ", "|    ep_rew_mean ", "|    total_timesteps      | 128 "):
        assert line in done.stdout
