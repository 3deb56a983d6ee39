"""Several agents: sharing a policy, and in self-play."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import fastrl
from fastrl import PPO, FastRLError

from support import off_policy, on_policy
from support.internals import (
    collect,
    collect_and_postprocess,
    env_factory_of,
    opponent_pool_of,
    policy_of,
)
from support.on_policy import Listener
from support.rich_envs import MIXED, SMALL, VECTOR, Race, Rich
from support.toy_envs import in_turn, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
pettingzoo = pytest.importorskip("pettingzoo")
TIC_TAC_TOE = "classic/tictactoe-v3"


def test_agents_that_finish_early_are_in_no_loss_count_or_statistic():
    agent, listener = PPO(Race(), n_steps=10, batch_size=8, normalize_obs=True), Listener()
    (report,) = agent.iterate(1, listener)
    assert report["timesteps"] == 2 * (2 + 4 + 5) == agent.state_dict()["obs_normalizer.count"]
    found = [(e.env_index, e.total_reward, e.terminated, e.info["who"]) for e in listener.episodes]
    assert (
        found
        == [(0, 2, True, "runner_0"), (1, 8, True, "runner_1"), (2, 15, False, "runner_2")] * 2
    )
    assert agent.state_dict()["obs_normalizer.mean"].tolist() == pytest.approx([14 / 11, 17 / 11])
    result = fastrl.evaluate(agent, Race, episodes=3, n_envs=2)
    assert result.returns.tolist() == [25 / 3] * 3 and result.lengths.tolist() == [5] * 3


def test_a_limit_truncates_all_who_are_left():
    agent, listener = PPO(Race(), n_steps=3, batch_size=8, max_episode_steps=3), Listener()
    agent.learn(1, listener)
    assert [(e.length, e.terminated) for e in listener.episodes] == [
        (2, True),
        (3, False),
        (3, False),
    ]


def test_the_central_critic_reads_the_state_and_fits_every_agents_return():
    settings = {"gamma": 0, "learning_rate": "lin_0.03", "central_critic": True}
    agent = PPO(Race, normalize_obs=True, **SMALL | settings).learn(52 * 30)
    rollout = collect(agent)
    rows = rollout.buffer.gather(rollout.indices, ["observations"])["observations"]
    assert rows[:, 2].equal(10 + rows[:, 1]) and rows[:, 3:].argmax(1).equal(rows[:, 0].long())
    np.testing.assert_allclose(policy_of(agent).values(rows), rows[:, 0] + 1, atol=0.1)


@pytest.mark.parametrize("lengths", [(2, 4, 5), (5, 2, 3)])
def test_the_critic_may_read_what_the_others_do_but_never_its_own_action(lengths):
    env, settings = Race(lengths), {"central_critic": True, "critic_sees_actions": True}
    agent = PPO(env, n_steps=7, batch_size=8, **settings)
    rollout = collect_and_postprocess(agent)
    columns, table = policy_of(agent).layout.other_actions, rollout.buffer["observations"]
    for step, moves in enumerate(env.moves):
        for own in moves:
            expected = torch.zeros(3, 3)
            for other in moves.keys() - {own}:
                expected[int(other[-1]), moves[other]] = 1
            assert table[step, int(own[-1]), columns].equal(expected.flatten())

    def acting(row):
        return row[columns].view(3, 3).sum(1).tolist()

    assert acting(rollout.last_observations[2]) == [n > 2 for n in lengths[:2]] + [0]
    assert acting(rollout.final_observations[0]) == [n > lengths[2] for n in lengths[:2]] + [0]


@pytest.mark.slow
def test_workers_and_turn_taking_wrappers_change_nothing():
    def in_turns():
        return pettingzoo.utils.parallel_to_aec(Race(actions=MIXED))

    settings = SMALL | {
        "n_envs": 3,
        "central_critic": True,
        "critic_sees_actions": True,
        "rnn": "gru",
    }
    ways = [(partial(Race, actions=MIXED), 0), (partial(Race, actions=MIXED), 2), (in_turns, 0)]
    agents = [PPO(env, env_workers=n, rnn_size=4, **settings).learn(100) for env, n in ways]
    for agent in agents:
        agent.close()
        assert same_tensors(agent.state_dict(), agents[0].state_dict())


@pytest.mark.parametrize("self_play", [False, True])
@pytest.mark.parametrize("member", [*on_policy.MEMBERS, *off_policy.MEMBERS])
def test_every_algorithm_trains_in_multi_agent_environments(member, self_play):
    make = on_policy.make if member in on_policy.MEMBERS else off_policy.make
    actions = VECTOR if member in off_policy.CONTINUOUS else Discrete(2)
    agent = make(member, partial(Race, actions=actions), self_play=self_play)
    before = agent.state_dict()
    *_, report = agent.iterate(on_policy.ROWS)
    assert not same_tensors(before, agent.state_dict())
    assert 2 < report["episode_return"] < 15 and ("opponents" in report) == self_play


def test_in_self_play_the_policy_controls_each_agent_and_gets_its_rewards():
    listener = Listener()
    PPO(Race, self_play=True, **SMALL).learn(120, listener)
    found = {(e.info["who"], e.total_reward, e.length, e.terminated) for e in listener.episodes}
    assert found == {("runner_0", 2, 2, True), ("runner_1", 8, 4, True), ("runner_2", 15, 5, False)}


def test_in_turns_a_step_lasts_until_the_next_turn_and_a_loss_reaches_the_last_move():
    agent = PPO(TIC_TAC_TOE, preset=False, **SMALL | {"n_steps": 100})
    buffer = collect(agent).buffer
    marks = buffer["observations"][:, :, :18].unflatten(2, (9, 2)).sum(2)
    ends = buffer["terminated"]
    assert (marks[1:] - marks[:-1])[~ends[:-1]].unique().tolist() == [1]
    assert marks[1:][ends[:-1]].unique(dim=0).tolist() == [[0, 0], [0, 1]]
    assert not buffer["rewards"][~ends].any()
    assert buffer["rewards"][ends].unique().tolist() == [-1, 0, 1]


def pool_of(agent):
    return {n: t.clone() for n, t in opponent_pool_of(agent).items()}


def test_promotion_needs_enough_episodes_and_a_high_enough_score():
    def reports(**settings):
        agent = PPO(partial(Race, (1, 1)), self_play=True, pool_size=3, **SMALL | settings)
        return agent, list(agent.iterate(24 * 8))

    assert reports(promotion_games=1000, promotion_score=0)[1][-1]["promotions"] == 0
    stalled = reports(promotion_games=5, promotion_score=2)[1][-1]
    assert stalled["promotions"] == 0 and 1 < stalled["opponent_score"] < 2
    agent, rising = reports(promotion_games=5, promotion_score=0.9)
    assert [(r["promotions"], r["opponents"]) for r in rising[::7]] == [(1, 2), (8, 3)]
    pool, last = pool_of(agent), "actor.layers.1.weight"
    assert pool["opponents.numbers"].tolist() == [0, 7, 8]
    assert pool[f"opponents.8.{last}"].equal(agent.state_dict()[last])
    assert pool[f"opponents.0.{last}"].equal(PPO(Race((1, 1)), net_arch=[8]).state_dict()[last])


@pytest.mark.parametrize("own", [{}, {"rnn": "gru", "rnn_size": 4, "frame_stack": 2}], ids=str)
def test_the_pool_is_frozen_and_resumes_with_the_run(own, tmp_path):
    settings = {"promotion_games": 4, "promotion_score": -2, "normalize_obs": True, "preset": False}
    agent = PPO(TIC_TAC_TOE, **SMALL, **settings, **own).learn(72)
    agent.save(tmp_path / "agent")
    loaded, pool = fastrl.load(tmp_path / "agent"), pool_of(agent)
    assert same_tensors(pool, pool_of(loaded)) and len(pool["opponents.numbers"]) > 1
    agent.close()
    assert same_tensors(agent.learn(48).state_dict(), loaded.learn(48).state_dict())
    later = pool_of(agent)
    assert all(later[name].equal(pool[name]) for name in pool if name[10].isdigit())


def test_a_recurrent_opponent_carries_its_hidden_state_as_the_policy_does():
    agent = PPO(
        Race((3, 3), VECTOR),
        self_play=True,
        rnn="lstm",
        log_std_init=-20,
        learning_rate=0,
        n_steps=9,
        batch_size=9,
    )
    policy_of(agent).actor.parameters[3:] += 0.3 * torch.randn(
        len(policy_of(agent).actor.parameters) - 3
    )
    env = env_factory_of(agent).instance
    collect(agent)
    for agent_index, name in enumerate(env.possible_agents):
        for step, moves in enumerate(env.moves):
            if step % 3 == 0:
                state = None
            expected, state = agent.predict([agent_index, step % 3], state)
            np.testing.assert_allclose(moves[name], expected, atol=1e-5)


def test_a_gymnasium_environment_with_possible_agents_has_one_agent():
    def make(**attributes):
        env = Rich()
        vars(env).update(attributes)
        return PPO(env, n_steps=64).learn(64)

    wrapper, plain = make(possible_agents=["one", "other"]), make()
    assert wrapper.backend["env_backend"] == "gymnasium"
    assert policy_of(wrapper).task_spec == policy_of(plain).task_spec
    assert same_tensors(wrapper.state_dict(), plain.state_dict())


class Unlike(Race):
    def observation_space(self, agent):
        return Box(0, 99, (2 + (agent == "runner_1"),))


class Careless(Race):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def step(self, actions):
        result = super().step(actions)
        del result[self.part]["runner_1"]
        return result


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PPO(Unlike()), r"observation spaces differ: runner_0 has .*runner_1 has .*\(3,\)"),
        (lambda: PPO(in_turn(Race(), Race((1, 2))), n_envs=2), "instances of race differ"),
        (lambda: PPO(Careless(0)).learn(8), "gave no observation for runner_1"),
        (lambda: PPO(Careless(1)).learn(8), "runner_1 has acted, but has no reward"),
        (lambda: PPO(Race(), batch_episodes=2), "need one agent in each environment"),
        (lambda: PPO(Rich(), self_play=True), "self_play needs a multi-agent environment"),
        (lambda: PPO(Race, self_play=True, env_workers=1), "env_workers must be 0"),
        (lambda: PPO(TIC_TAC_TOE, self_play=False), "played in turns, which needs self_play"),
        (lambda: PPO(TIC_TAC_TOE, env_backend="native"), "which is PettingZoo's"),
        (lambda: PPO(TIC_TAC_TOE, env_kwargs={"size": 4}), "env_kwargs do not fit"),
        (lambda: PPO("classic/tictactoe-v2"), "did you mean classic/tictactoe-v3"),
        (lambda: fastrl.envs.make(TIC_TAC_TOE), "cannot be a VectorEnv"),
    ],
)
def test_bad_multi_agent_environments_are_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call()
