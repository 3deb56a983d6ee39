"""`action_probabilities`, `log_prob` and `to_torch`, against float64 and against sampling."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from torch import nn

import fastrl

from support import off_policy, on_policy
from support.rich_envs import MIXED, NESTED, SMALL, VECTOR, Rich, everything
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
WIDE = Box(np.float32([-1, 10]), np.float32([5, 11]))


def shaken(agent):
    """A new policy is nearly uniform, which would hide mistakes."""
    weights = agent.state_dict()
    for tensor in weights.values():
        if tensor.dtype == torch.float32:
            tensor += 0.3 * torch.randn_like(tensor)
    agent.load_state_dict(weights)
    return agent


def agent_for(kind, actions, **settings):
    return shaken(kind(lambda: Rich(actions=actions), n_envs=1, net_arch=[8], **settings))


def batch_of(space, count=6):
    batch = batch_space(space, count)
    batch.seed(0)
    return batch.sample()


def in_float64(agent, observations, activation=np.tanh, head="actor.layers.1"):
    w = {name: tensor.double().numpy() for name, tensor in agent.state_dict().items()}
    hidden = activation(observations @ w["actor.layers.0.weight"].T + w["actor.layers.0.bias"])
    return hidden @ w[f"{head}.weight"].T + w[f"{head}.bias"]


def relu(x):
    return np.maximum(x, 0)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def log_normal(x, mean, log_std):
    return (-0.5 * ((x - mean) / np.exp(log_std)) ** 2 - log_std - math.log(2 * math.pi) / 2).sum(1)


def close(found, wanted):
    found = found.detach() if torch.is_tensor(found) else found
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [fastrl.PPO, fastrl.PPG, fastrl.TRPO, fastrl.ACER])
def test_a_categorical_policy_with_masks(kind):
    agent, seen = agent_for(kind, Discrete(4, start=-1)), batch_of(VECTOR)
    masks, actions = np.arange(24).reshape(6, 4) % 3 > 0, np.arange(6) % 4 - 1
    logits = in_float64(agent, seen)
    close(agent.action_probabilities(seen), softmax(logits))
    close(agent.action_probabilities(seen[2]), softmax(logits)[2])
    close(agent.to_torch()(torch.from_numpy(seen)), logits)
    wanted = softmax(np.where(masks, logits, -np.inf))
    close(agent.action_probabilities(seen, action_masks=masks), wanted)
    for owner in (agent, agent.to_torch().requires_grad_(False)):
        found = owner.log_prob(seen, actions, action_masks=masks)
        close(np.exp(np.asarray(found)), wanted[range(6), actions + 1])
    assert agent.log_prob(seen[0], -1, action_masks=masks[0]) == -math.inf


@pytest.mark.parametrize(
    ("space", "counts"), [(MultiDiscrete([3, 2], start=[1, -1]), [3, 2]), (MultiBinary(2), [2, 2])]
)
def test_each_entry_of_an_action_has_its_own_classes(space, counts):
    agent, seen, actions = agent_for(fastrl.A2C, space), batch_of(VECTOR), batch_of(space)
    parts = [softmax(x) for x in np.split(in_float64(agent, seen), counts[:1], 1)]
    close(agent.action_probabilities(seen), np.concatenate(parts, 1))
    classes = actions - getattr(space, "start", 0)
    wanted = parts[0][range(6), classes[:, 0]] * parts[1][range(6), classes[:, 1]]
    close(agent.log_prob(seen, actions), np.log(wanted))


def test_a_mixed_action_adds_a_gaussian_to_its_classes():
    agent, seen, actions = agent_for(fastrl.PPO, MIXED), batch_of(VECTOR), batch_of(MIXED)
    *logits, means = np.split(in_float64(agent, seen), [3, 5, 7], 1)
    classes = [actions["move"][:, 0] - 1, actions["move"][:, 1] + 1, actions["use"]]
    wanted = log_normal(actions["aim"], means, agent.state_dict()["log_std"].double().numpy())
    for part, chosen in zip(logits, classes, strict=True):
        wanted += np.log(softmax(part)[range(6), chosen])
    close(agent.log_prob(seen, actions), wanted)
    close(agent.to_torch().log_prob(seen, actions), wanted)


def test_a_gaussian_is_not_clipped():
    agent, seen = agent_for(fastrl.NPG, WIDE, std_mode="state_dependent"), batch_of(VECTOR)
    actions, log_std = batch_of(WIDE) - 8, in_float64(agent, seen, head="log_std_head.layers.0")
    close(agent.log_prob(seen, actions), log_normal(actions, in_float64(agent, seen), log_std))


@pytest.mark.parametrize("kind", [fastrl.SAC, fastrl.TQC])
def test_a_squashed_density_is_in_the_units_of_the_space(kind):
    agent, seen, actions = agent_for(kind, WIDE, buffer_size=9), batch_of(VECTOR), batch_of(WIDE)
    mean = in_float64(agent, seen, relu)
    log_std = in_float64(agent, seen, relu, "log_std_head.layers.0")
    unit = (actions - np.array([2, 10.5])) / [3, 0.5]
    wanted = log_normal(np.arctanh(unit), mean, log_std) - np.log((1 - unit**2) * [3, 0.5]).sum(1)
    close(agent.log_prob(seen, actions), wanted)
    close(agent.to_torch().log_prob(seen, actions), wanted)
    close(agent.to_torch()(seen), agent.predict(seen)[0])

    steps = (np.arange(200) + 0.5) / 200
    grid = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * [6, 1] + WIDE.low
    density = np.exp(agent.log_prob(np.repeat(seen[:1], len(grid), 0), grid))
    assert density.mean() * 6 == pytest.approx(1, abs=0.02)
    assert np.isfinite(agent.log_prob(seen[0], WIDE.high))
    assert agent.log_prob(seen[0], [5.1, 10.5]) == -math.inf


@pytest.mark.parametrize("member", ["dqn", "qrdqn", "acer"])
def test_the_probabilities_are_those_of_predicts_samples(member):
    agent = shaken(off_policy.make(member, lambda: Rich(actions=Discrete(4))).learn(20))
    seen, masks = np.tile(batch_of(VECTOR, 1), (20_000, 1)), np.tile([1, 0, 1, 1], (20_000, 1))
    actions, _ = agent.predict(seen, deterministic=False, action_masks=masks)
    found = agent.action_probabilities(seen[0], action_masks=masks[0])
    np.testing.assert_allclose(found, np.bincount(actions, minlength=4) / 20_000, atol=0.012)
    close(agent.log_prob(seen[:9], actions[:9], action_masks=masks[:9]), np.log(found[actions[:9]]))
    if member != "acer":
        close(np.sort(found), [0, 0.1, 0.1, 0.8])


@pytest.mark.parametrize("rnn", ["lstm", "gru"])
def test_a_recurrent_policy_reads_its_state(rnn):
    agent = agent_for(fastrl.PPO, Discrete(3), rnn=rnn, rnn_size=4)
    module, state, own_state = agent.to_torch().double(), None, None
    for seen in batch_of(VECTOR, 6).reshape(3, 2, 3):
        fresh, found = agent.action_probabilities(seen), agent.action_probabilities(seen, state)
        assert np.allclose(found, fresh) == (state is None)
        close(agent.action_probabilities(seen, state, [True, False]), [fresh[0], found[1]])
        close(module.log_prob(seen, [0, 2], own_state), agent.log_prob(seen, [0, 2], state))
        logits, own_state = module(seen, own_state)
        close(logits.softmax(1), found)
        state = agent.predict(seen, state)[1]


@pytest.mark.parametrize(
    ("kind", "space", "call", "message"),
    [
        (fastrl.PPO, WIDE, lambda a, s: a.action_probabilities(s), "for discrete actions"),
        (fastrl.TD3, WIDE, lambda a, s: a.log_prob(s, batch_of(WIDE)), "deterministic"),
        (fastrl.SAC, Box(1, 1, (1,)), lambda a, s: a.log_prob(s[0], [1]), "equal bounds"),
        (fastrl.PPO, WIDE, lambda a, s: a.log_prob(s[0], [0, math.nan]), "holds NaN"),
        (fastrl.PPO, WIDE, lambda a, s: a.log_prob(s, [0, 1, 2]), "action has shape"),
        (fastrl.PPO, Discrete(3), lambda a, s: a.log_prob(s[0], 3), "3 is not in Discrete"),
        (fastrl.PPO, Discrete(3), lambda a, s: a.log_prob(s, [0, 1]), "6 observations"),
        (fastrl.PPO, Discrete(3), lambda a, s: a.log_prob(s, None), "array of numbers"),
        (fastrl.PPO, MultiBinary(2), lambda a, s: a.log_prob(s[0], [0, 2]), "only 0 and 1"),
        (fastrl.PPO, MIXED, lambda a, s: a.log_prob(s[0], {"use": 0}), "lacks the key 'aim'"),
        (fastrl.PPO, WIDE, lambda a, s: a.to_torch()(s[0]), r"batch of shape \[batch, 3\]"),
        (fastrl.PPO, WIDE, lambda a, s: a.to_torch()(s, torch.ones(6, 1)), "not recurrent"),
    ],
)
def test_refusals(kind, space, call, message):
    with pytest.raises(fastrl.FastRLError, match=message):
        call(agent_for(kind, space), batch_of(VECTOR))


def _own_modules():
    encoder = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout())
    return on_policy.make("ppo", "Pendulum-v1", encoder=encoder)


AGENTS = {
    "ppg": lambda: on_policy.make("ppg", "Pendulum-v1", **on_policy.NORMALIZED),
    "linear": lambda: on_policy.make("trpo", "Pendulum-v1", baseline="linear", std_mode="fixed"),
    "own": _own_modules,
    "td3": lambda: off_policy.make("td3", normalize_obs=True, n_critics=3, residual_blocks=1),
    "qrdqn": lambda: off_policy.make("qrdqn"),
    "image": lambda: fastrl.PPO(
        lambda: Rich(Dict(image=Box(0, 255, (36, 36, 1), np.uint8), rest=NESTED)),
        **SMALL,
        normalize_obs=True,
    ),
}


@pytest.mark.parametrize("name", AGENTS)
def test_the_module_is_a_copy_that_trains_and_loads_back(name):
    agent = AGENTS[name]().learn(20)
    before, module, seen = agent.state_dict(), agent.to_torch(), batch_of(agent.observation_space)
    assert same_tensors(module.state_dict(), before)
    module = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    module.train()(seen).sin().sum().backward()
    optimizer.step()
    assert same_tensors(agent.state_dict(), before)
    assert not same_tensors(module.state_dict(), before)
    agent.load_state_dict(module.eval().state_dict())
    outputs = module(seen)
    is_discrete = isinstance(agent.action_space, Discrete)
    close(outputs.argmax(1) if is_discrete else outputs.clamp(-2, 2), agent.predict(seen)[0])


def test_the_module_takes_stacked_frames_and_masks_in_the_observation():
    settings = {"frame_stack": 2, "central_critic": True, "normalize_obs": True}
    agent = shaken(fastrl.PPO(everything, **SMALL, **settings).learn(24))
    env = everything()
    first, second = env.reset(seed=0)[0], env.reset()[0]
    state = agent.predict(first)[1]
    action = agent.predict(second, state)[0]
    stacked = torch.utils._pytree.tree_map(lambda *x: np.stack(x)[None], first, second)
    stacked["action_mask"] = second["action_mask"][None]
    found = agent.to_torch().log_prob(stacked, action)
    close(found, [agent.log_prob(second, action, state)])
