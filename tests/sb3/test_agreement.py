"""The same calls on both libraries, with their results side by side."""

import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from support.sb3_scripts import OURS, SMALL, THEIRS, Tables, Walk, small, walk_for

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
METHODS = ("__init__", "learn", "predict", "save", "load", "set_env", "set_parameters")


def signature(function):
    return [(name, p.default) for name, p in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("name", SMALL)
def test_the_arguments_have_the_same_order_and_defaults(name):
    for method in METHODS:
        ours, theirs = (signature(getattr(getattr(x, name), method)) for x in (OURS, THEIRS))
        assert ours == theirs


@pytest.mark.parametrize("name", SMALL)
def test_the_defaults_reach_the_agent_and_no_preset_does(name):
    env = (
        "CartPole-v1" if isinstance(walk_for(name).action_space, spaces.Discrete) else "Pendulum-v1"
    )
    policy = "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy"
    ours, theirs = (getattr(library, name)(policy, env) for library in (OURS, THEIRS))
    settings = ours.agent.settings
    for argument, default in signature(type(theirs))[2:]:
        assert argument == "seed" or settings.get(argument, default) == default
    assert (settings["n_envs"], settings["preset"], settings.get("noise_type")) == (1, False, None)
    assert shapes(ours) == shapes(theirs)
    assert ours.agent.backend["collector"] == "fused"


def shapes(model):
    return {name: tensor.shape for name, tensor in model.policy.state_dict().items()}


def assert_same_actions(ours, theirs):
    observations = theirs.get_env().reset()
    actions = [model.predict(observations, deterministic=True)[0] for model in (ours, theirs)]
    np.testing.assert_allclose(*actions, rtol=1e-4, atol=1e-5)
    assert actions[0].shape == actions[1].shape and actions[0].dtype == actions[1].dtype


class Events(BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _note(self, event):
        self.seen.append((event, self.model.num_timesteps))
        return True

    def _on_training_start(self):
        self._note("training starts")

    def _on_rollout_start(self):
        self._note("rollout starts")

    def _on_step(self):
        return self._note(self.locals["dones"].tolist())

    def _on_rollout_end(self):
        self._note("rollout ends")

    def _on_training_end(self):
        self._note("training ends")


@pytest.mark.parametrize("name", SMALL)
def test_the_events_and_the_tags_are_the_same(name):
    found = []
    for library in (OURS, THEIRS):
        arguments = {"train_freq": 20} if "train_freq" in SMALL[name] else {}
        model = small(library, name, make_vec_env(lambda: walk_for(name), 2), **arguments)
        tables, events = Tables(model), Events()
        model.learn(150 if arguments else 50, events, log_interval=2 if arguments else 1)
        steps, tags = [row["step"] for row in tables.rows], set().union(*tables.rows)
        found.append((events.seen, steps, tags, model._n_updates))
    assert found[0] == found[1]


def test_a_rollout_of_episodes_has_the_same_events():
    events = Events(), Events()
    for library, callback in zip((OURS, THEIRS), events, strict=True):
        small(library, "TD3", train_freq=(2, "episode")).learn(40, callback)
    assert events[0].seen == events[1].seen


@pytest.mark.parametrize("name", SMALL)
def test_weights_pass_between_the_libraries(name):
    ours, theirs = (small(library, name) for library in (OURS, THEIRS))
    theirs.learn(32).save("theirs")
    ours.set_parameters({"policy": theirs.get_parameters()["policy"]})
    assert_same_actions(ours, theirs)
    loaded = getattr(OURS, name).load("theirs", walk_for(name))
    assert_same_actions(loaded, theirs)
    assert (loaded.num_timesteps, loaded.n_steps) == (32, theirs.n_steps)
    loaded.learn(32).save("ours")
    theirs.set_parameters(getattr(OURS, name).load("ours").get_parameters(), exact_match=False)
    assert_same_actions(loaded, theirs)


@pytest.mark.parametrize(
    ("policy", "observations", "actions", "options"),
    [
        ("Mlp", spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), {}),
        ("Mlp", spaces.MultiDiscrete([2, 3]), spaces.Discrete(3), {"activation_fn": torch.nn.ELU}),
        ("Mlp", IMAGE, None, {"net_arch": {"pi": [4], "vf": [5, 6]}}),
        ("Cnn", IMAGE, None, {"net_arch": None}),
        ("Cnn", IMAGE, None, {"features_extractor_kwargs": {"features_dim": 7}}),
        ("Cnn", spaces.Box(0, 1, (1, 36, 36)), None, {"normalize_images": False}),
        ("MultiInput", spaces.Dict(a=spaces.Discrete(3), b=IMAGE), None, {}),
        ("MultiInput", spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.MultiBinary(2)), None, {}),
    ],
)
def test_the_policies_compute_the_same(policy, observations, actions, options):
    ours, theirs = (
        small(library, "PPO", Walk(actions, observations), policy, options)
        for library in (OURS, THEIRS)
    )
    theirs.save("theirs")
    ours.set_parameters("theirs")
    OURS.PPO.load("theirs").save("model")
    assert shapes(ours) == shapes(theirs)
    assert_same_actions(OURS.PPO.load("model"), theirs)
    results, observation = [], observations.sample()
    for model in (ours, theirs):
        batch, is_batch = model.policy.obs_to_tensor(observation)
        chosen, *others = model.policy(batch, deterministic=True)
        evaluated = model.policy.evaluate_actions(batch, chosen)
        results.append((is_batch, chosen, others, evaluated, model.policy.extract_features(batch)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["DQN", "QRDQN", "TD3", "SAC", "TQC"])
def test_the_q_values_are_the_same(name):
    ours, theirs = (small(library, name) for library in (OURS, THEIRS))
    ours.policy.load_state_dict(theirs.policy.state_dict())
    part = {"DQN": "q_net", "QRDQN": "quantile_net"}.get(name, "critic")
    inputs = [torch.randn(4, 3), torch.rand(4, 2)][: 2 if part == "critic" else 1]
    for network in (part, f"{part}_target"):
        torch.testing.assert_close(*(getattr(model, network)(*inputs) for model in (ours, theirs)))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_state_dependent_exploration(name):
    ours, theirs = (small(x, name, use_sde=True, sde_sample_freq=4) for x in (OURS, THEIRS))
    assert ours.policy.state_dict().keys() == theirs.policy.state_dict().keys()
    theirs.policy.load_state_dict(ours.learn(32).policy.state_dict())
    assert_same_actions(ours, theirs)


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_an_update_from_the_same_rollout_gives_the_same_weights(name):
    """Theirs is made to take the actions that ours took. The episodes end at a time limit."""
    arguments = {"n_steps": 24, "learning_rate": 0.01, "gamma": 0.9}
    arguments |= {"batch_size": 24, "n_epochs": 3} if name == "PPO" else {}
    ours = small(OURS, name, env := Walk(spaces.Discrete(3), spaces.Box(-1, 1, (3,))), **arguments)
    theirs = small(THEIRS, name, Walk(spaces.Discrete(3), spaces.Box(-1, 1, (3,))), **arguments)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    ours.learn(24)
    taken = iter(env.actions)
    theirs.policy.action_dist.sample = lambda: torch.as_tensor(next(taken))[None]
    theirs.learn(24)
    torch.testing.assert_close(*(x.policy.state_dict() for x in (ours, theirs)), atol=2e-4, rtol=0)


def test_an_off_policy_agent_normalises_as_the_vec_normalize_does():
    envs = VecNormalize(make_vec_env(Walk, 2), clip_obs=1.5)
    ours, theirs = small(OURS, "SAC", envs).learn(48), small(THEIRS, "SAC", envs)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    envs.training = False
    assert_same_actions(ours, theirs)
    observations = envs.reset()
    on_raw = ours.agent.predict(envs.get_original_obs())[0]
    np.testing.assert_allclose(on_raw, theirs.predict(observations, deterministic=True)[0], 1e-4)
    rewards = np.array([1, 1000], np.float32)
    shaped = ours._internals.trainer.state.replay.sampler.shaped(torch.from_numpy(rewards))
    np.testing.assert_allclose(shaped, envs.normalize_reward(rewards), rtol=1e-5)
