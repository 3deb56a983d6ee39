"""Each feature, by learning what fails without it. bench/hard_tasks_bench.py has the full tasks."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hard_tasks import QUIZ, TASKS, TAXI, make
from hard_tasks_bench import Strict

import fastrl

from support.rich_envs import Race

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]


def score(agent, steps):
    return fastrl.evaluate(agent.learn(steps), episodes=30).mean


@pytest.mark.parametrize(("name", "goal", "ceiling"), [("images", 9, 6), ("critic", 9.9, 8)])
def test_an_example_needs_its_feature(name, goal, ceiling):
    task = TASKS[name]
    assert score(make(task), task.steps) > goal
    assert score(make(task, **task.without), task.steps) < ceiling


def test_mixed_actions_learn_every_part():
    assert score(make(TASKS["spaces"]), TASKS["spaces"].steps) > 27


class Recall(gymnasium.Env):
    """Shows a cue, and pays for naming it three steps later."""

    observation_space, action_space = Discrete(3), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        return 2, float(self.time == 4 and action == self.cue), self.time == 4, False, {}


@pytest.mark.parametrize("rnn", ["lstm", "gru", None])
def test_only_memory_recalls_a_cue(rnn):
    own = {"rnn": rnn, "rnn_size": 16} if rnn else {}
    settings = QUIZ | {"gamma": 0.9, "learning_rate": 0.01, "n_steps": 16, "net_arch": []}
    found = score(fastrl.PPO(Recall, **settings, **own), 4096)
    assert found == 1 if rnn else found < 0.75


def test_taxi_never_takes_an_illegal_action():
    agent = fastrl.PPO(lambda: Strict(gymnasium.make(TAXI)), n_epochs=1).learn(2048)
    assert fastrl.evaluate(agent, episodes=4, deterministic=False).returns.min() >= -200


class Roles(Race):
    """All earn 1 if each agent names its own number."""

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        is_right = list(actions.values()) == [0, 1, 2]
        return observations, dict.fromkeys(rewards, float(is_right)), *rest


def test_agents_that_share_a_policy_learn_to_differ():
    settings = QUIZ | {"n_steps": 4, "central_critic": True, "critic_sees_actions": True}
    assert score(fastrl.PPO(lambda: Roles((1, 1, 1)), **settings), 384 * 25) == 1


class Undercut(Race):
    """Naming one less than the other wins 1, and naming 5 earns 0.3 besides. So the best reply
    to chance is 5, to that it is 4, and so on down.
    """

    def __init__(self):
        super().__init__((1, 1), Discrete(6))

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        pairs = zip(actions.items(), reversed(actions.values()), strict=True)
        rewards = {a: (own == other - 1) + 0.3 * (own == 5) for (a, own), other in pairs}
        return observations, rewards, *rest


@pytest.mark.parametrize(("threshold", "expected"), [(9, [5]), (0.2, [5, 4])])
def test_self_play_learns_to_answer_its_snapshots(threshold, expected):
    """Without promotions the opponent stays random. With them it learns 5, which 4 then beats."""
    settings = QUIZ | {"n_steps": 8, "learning_rate": 0.01, "ent_coef": 0.1, "net_arch": []}
    agent = fastrl.PPO(Undercut, self_play=True, promotion_score=threshold, pool_size=1, **settings)
    answers = [agent.predict(np.zeros(2))[0] for _ in agent.iterate(256 * 60)]
    phases = [(answer, len(list(run))) for answer, run in itertools.groupby(answers[5:])]
    assert [answer for answer, _ in phases] == expected
    assert all(length >= 10 for _, length in phases)
