"""Central critics, and critics of vector rewards."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import fastrl
from fastrl import PPO, FastRLError

from support import off_policy, on_policy, references
from support.internals import algorithm_of, backend_of, collect, policy_of
from support.references import assert_close
from support.rich_envs import IMAGE, SMALL, VECTOR, Rich
from support.toy_envs import Endless, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")


def central(way="key", seen=VECTOR, **settings):
    return PPO(partial(Rich, seen, state=way), central_critic=True, **SMALL | settings)


def test_the_state_is_the_same_by_key_info_or_method_and_a_truncation_bootstraps_from_it():
    agents = [central(way) for way in ("key", "info", "method")]
    rollout = collect(agents[0])
    assert backend_of(agents[0]).net == "native" and len(rollout.truncated_indices)
    assert rollout.final_observations[:, 3:].unique(dim=0).tolist() == [[5, 50]]
    for agent in agents[1:]:
        assert collect(agent).buffer["observations"].equal(rollout.buffer["observations"])


@pytest.mark.parametrize("settings", [{}, {"net_backend": "torch"}, {"rnn": "gru"}], ids=str)
def test_the_actor_never_sees_the_state(settings):
    agent, seen = central(normalize_obs=True, **settings).learn(48), np.float32([0.1, 0.2, 0.3])
    given = [{"seen": seen, "state": state} for state in ([0, 50], [4, 50])]
    logits = [
        policy_of(agent).actor.forward(policy_of(agent).preprocessor.encode(x)[0], ["policy"])
        for x in given
    ]
    assert same_tensors(*logits) and agent.value(given[0]) != agent.value(given[1])
    assert agent.predict({"seen": seen})[0] == agent.predict(given[0])[0]
    assert agent.value({"seen": seen}, privileged_state=[4, 50]) == agent.value(given[1])
    fewer = gymnasium.wrappers.FilterObservation(Rich(state="key"), ["seen"])
    assert fastrl.evaluate(agent, fewer, 2).mean == (6 + 15) / 2


def test_a_central_critic_has_its_own_steps_clipping_normaliser_and_rnn():
    own = {"critic_batch_size": 6, "n_critic_updates": 3, "critic_learning_rate": 0.1}
    agent = central(
        seen=IMAGE,
        normalize_state=True,
        critic_max_grad_norm=1e-12,
        rnn="lstm",
        rnn_for="critic",
        **own,
    )
    before = agent.state_dict()
    (report,) = agent.iterate(24)
    after = agent.state_dict()
    assert (report["gradient_steps"], report["critic_gradient_steps"]) == (2 * 3, 3 * 4)
    assert after["state_normalizer.mean"][1] == 50 and "obs_normalizer.mean" not in after
    assert after["critic_rnn.cell.weight_ih"].shape[1] == 2
    moves = {name: (after[name] - before[name]).abs().max() for name in after if "bias" in name}
    assert all((move < 1e-6) == name.startswith("critic") for name, move in moves.items())


def test_the_actor_may_still_fit_a_value_head():
    agent = central(actor_value_head=True, learning_rate=0.03, gamma=0)
    first, *_, last = agent.iterate(24 * 30)
    assert last["actor_value_loss"] < first["actor_value_loss"] / 3
    assert last["value_loss"] != last["actor_value_loss"]
    assert not any(name.startswith("aux_critic") for name in central().state_dict())


@pytest.mark.parametrize("member", [*on_policy.MEMBERS, *off_policy.CONTINUOUS])
def test_each_algorithm_with_a_separate_critic_fits_it_to_the_state(member):
    make = on_policy.make if member in on_policy.MEMBERS else off_policy.make
    env = partial(Rich, actions=VECTOR, state="info")
    agent = make(member, env, central_critic=True, normalize_obs=True)
    before = agent.state_dict()
    after = agent.learn(on_policy.ROWS).state_dict()
    first = "critic.layers.0.weight"
    assert after["actor.layers.0.weight"].shape[1] == 3
    assert after[first].shape[1] == 5 + 3 * (member in off_policy.MEMBERS)
    assert (after[first] != before[first])[:, 3].any()


class Salary(Endless):
    reward_space = Box(-np.inf, np.inf, (3,))

    def __init__(self):
        super().__init__(reward=np.array([1.0, -200.0, 0.01]))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_component_has_its_own_gae_and_the_advantages_add_up(backend):
    agent = PPO(
        partial(Rich, rewards=3), learning_rate=0, net_backend=backend, reward_shift=6, **SMALL
    )
    rollout = collect(agent)
    algorithm_of(agent).update(rollout, 0)
    buffer, weights = rollout.buffer, on_policy.in_float64(agent)
    following = torch.cat([buffer["observations"][1:], rollout.last_observations[None]])
    following.flatten(0, 1)[rollout.truncated_indices] = rollout.final_observations
    values = [
        references.mlp_outputs(references.frozen(weights), x[..., :3].double(), "tanh")["value"]
        for x in (buffer["observations"], following)
    ]
    rewards = buffer["rewards"][..., None] / 6 * torch.tensor([1, 2, 3]) + 2
    flags = (buffer[name][..., None].expand_as(rewards) for name in ("terminated", "truncated"))
    advantages, returns = references.gae(rewards, *values, *flags, 0.99, 0.95)
    assert_close(buffer["returns"], returns, 1e-5)
    assert_close(buffer["advantages"], advantages.sum(2), 1e-5)


def test_components_of_any_scale_are_valued_in_their_own_units():
    settings = {"gamma": 0.5, "normalize_value": True, "learning_rate": "lin_0.03"}
    agent = PPO(Salary, normalize_reward=True, **SMALL | settings)
    *_, report = agent.iterate(24 * 120)
    assert agent.value([1.0]) == pytest.approx([2, -400, 0.02], rel=0.03)
    assert agent.value([[1.0]] * 5).shape == (5, 3)
    assert (
        report["episode_return"]
        == pytest.approx(4 * -198.99)
        == fastrl.evaluate(agent, episodes=1).mean
    )


@pytest.mark.parametrize("member", on_policy.MEMBERS)
def test_every_on_policy_algorithm_takes_vector_rewards(member):
    agent = on_policy.make(member, partial(Rich, rewards=2), normalize_value=True, batch_episodes=6)
    on_policy.updates(agent, 2)
    first, second = agent.state_dict()["value_normalizer.mean"].tolist()
    assert second == pytest.approx(2 * first, rel=0.2)


class Salaries(gymnasium.vector.VectorEnv):
    """Gymnasium's own vector environments cannot carry vector rewards."""

    num_envs, metadata, single_reward_space = 2, {"autoreset_mode": "NextStep"}, Salary.reward_space
    single_observation_space, single_action_space = VECTOR, VECTOR

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((2, 3)), {}

    def step(self, actions):
        self.time += 1
        rewards = self.time * np.array([[1, 2, 3], [4, 5, 6]])
        return np.zeros((2, 3)), rewards, np.array([self.time == 2, False]), np.zeros(2, bool), {}


def test_a_vector_environment_may_give_vector_rewards():
    buffer = collect(PPO(Salaries(), n_steps=4, batch_size=4)).buffer
    assert buffer["reward_parts"][:, :, 1].T.tolist() == [[2, 4, 0, 8], [5, 10, 15, 20]]
    assert buffer["reward_parts"].sum(2).equal(buffer["rewards"])


def test_a_wrapper_that_sums_the_components_makes_one_value():
    agent = PPO(gymnasium.wrappers.TransformReward(Salary(), sum), n_steps=64).learn(64)
    assert agent.value([1.0]).shape == ()


def losing_its_state():
    env = Rich(state="info")
    agent = PPO(env, central_critic=True)
    env.states = None
    return agent


def with_another_reward():
    agent = PPO(env := Salary())
    env.reward = np.ones(2)
    return agent


def recurrent_value_without_its_state():
    agent = central("info", rnn="gru")
    return agent.value(np.zeros(3), agent.predict(np.zeros(3))[1], privileged_state=[0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: central(None), "no observation key state, no info.* and no state"),
        (lambda: central(state_key="critic"), "no observation key critic"),
        (lambda: PPO("CartPole-v1", central_critic=True), "on native has none"),
        (lambda: losing_its_state().learn(8), r"needs info\['state'\], which is missing"),
        (lambda: central("info").value(np.zeros(3)), "needs a finite privileged_state"),
        (
            lambda: central("info").value(np.zeros(3), privileged_state=[1]),
            r"state has shape \(1,\)",
        ),
        (recurrent_value_without_its_state, "critic's part of state is not known"),
        (lambda: central(critic=nn.Linear(3, 1)), r"critic failed .* \[2, 5\]"),
        (lambda: central(shared_trunk=True), "central_critic needs a critic of its own"),
        (lambda: central(critic_sees_actions=True), "needs agents that share the policy"),
        (lambda: PPO(Rich(), actor_value_head=True), "needs a critic that stands apart"),
        (lambda: fastrl.ACER(Rich(), central_critic=True), "acer has no setting central_critic"),
        (lambda: fastrl.ACER(Salary()), "3 components.*take one of ppo"),
        (lambda: PPO(Salary(), baseline="linear"), "take baseline mlp"),
        (lambda: PPO(Salary(), critic=nn.Linear(1, 1)), r"shape \[2, 3\], not \[2, 1\]"),
        (lambda: with_another_reward().learn(8), r"shape \(2,\), but must have 3 components"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call()
