"""Rollouts of whole episodes, warm-up, and budgets in episodes."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fastrl import FastRLError
from fastrl._collect import whole_episodes

from support.internals import algorithm_of, collect_episodes, counters_of
from support.on_policy import ROWS, Listener, make, updates
from support.toy_envs import Counter, Faulty, Telling, explode, in_turn, same_tensors

KINDS = ((150, "truncated"), (1, "both"), (64, "terminated"), (3, "truncated"))
UNLIMITED = {"max_episode_steps": None}


def whole(agent, count):
    return collect_episodes(agent, count)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_rollout_is_those_episodes_and_nothing_else(mode):
    makers = [partial(Counter, n, ending, offset=1000 * n) for n, ending in KINDS]
    env = (
        in_turn(*(m() for m in makers))
        if mode is None
        else SyncVectorEnv(makers, autoreset_mode=mode)
    )
    agent = make("npg", env, batch_episodes=6, **UNLIMITED)
    rollout, played = whole(agent, 6), (KINDS * 2)[:6]
    buffer, ends = rollout.buffer, np.cumsum([n for n, _ in played]) - 1
    assert buffer["observations"].flatten().tolist() == [
        1000 * n + t for n, _ in played for t in range(n)
    ]
    assert buffer["terminated"].flatten().nonzero().flatten().tolist() == list(ends[[1, 2, 5]])
    finals = dict(
        zip(
            rollout.truncated_indices.tolist(),
            rollout.final_observations[:, 0].tolist(),
            strict=True,
        )
    )
    assert finals == {ends[0]: 150_150, ends[3]: 3003, ends[4]: 150_150}
    assert agent.num_timesteps == len(rollout.indices) == ends[-1] + 1
    assert counters_of(agent).metrics()["episode_length"] == (ends[-1] + 1) / 6


def test_python_environments_take_no_step_that_is_not_learnt_from():
    envs = [Counter(*kind) for kind in KINDS]
    agent = make("trpo", in_turn(*envs), batch_episodes=8, use_masks=False, **UNLIMITED)
    reports = updates(agent, 2)
    assert [report["episodes"] for report in reports] == [8, 16]
    assert reports[-1]["timesteps"] == sum(len(env.actions) for env in envs) == 4 * 218
    assert len({seed for env in envs for seed in env.seeds}) == 16
    assert envs[0].actions[:150] != envs[0].actions[150:300]


def test_every_backend_plays_the_same_episodes():
    ways = (
        {"env_backend": "native"},
        {"env_backend": "gymnasium"},
        {"env_workers": 2, "env_backend": "gymnasium"},
    )
    agents = [make("trpo", batch_episodes=7, frame_stack=2, **way) for way in ways]
    for agent in agents:
        updates(agent, 2)
        agent.close()
        assert same_tensors(agent.state_dict(), agents[0].state_dict())


def test_callbacks_hear_of_those_episodes_alone():
    heard, env = Listener(), in_turn(Telling(5), Telling(2))
    make("a2c", env, n_envs=2, batch_episodes=3).learn(1, heard)
    assert heard.steps == [(0, 5, 5), (1, 2, 2), (0, 5, 10)]


def test_the_length_cap_cuts_episodes_and_without_it_an_endless_one_is_an_error(monkeypatch):
    endless = partial(Counter, -1)
    (report,) = updates(make("npg", endless, batch_episodes=2, max_episode_steps=70))
    assert (report["timesteps"], report["episode_length"]) == (140, 70)
    monkeypatch.setattr(whole_episodes, "_LONGEST_WITHOUT_A_LIMIT", 200)
    with pytest.raises(FastRLError, match=r"not ended after 200 steps.*max_episode_steps"):
        updates(make("npg", endless, batch_episodes=2, **UNLIMITED))


def test_training_goes_on_after_a_failure_within_an_episode():
    agent = make("npg", Faulty(explode, length=10), n_envs=1, batch_episodes=2)
    with pytest.raises(ZeroDivisionError):
        updates(agent)
    assert updates(agent)[0]["timesteps"] == 20


@pytest.mark.parametrize("shape", [{}, {"batch_episodes": 2}])
def test_warm_up_episodes_reach_the_normaliser_before_the_first_rollout(shape, monkeypatch, caplog):
    agent = make(
        "ppo",
        lambda: Counter(5, offset=1000),
        normalize_obs=True,
        warmup_episodes=3,
        batch_size=8,
        **shape,
    )
    algorithm, seen, rows = algorithm_of(agent), [], 10 if shape else ROWS
    update = algorithm.update
    monkeypatch.setattr(
        algorithm, "update", lambda *a: seen.append(agent.state_dict()) or update(*a)
    )
    agent.learn(15 + rows).learn(rows)
    assert [state["obs_normalizer.count"] for state in seen] == [15, 15 + rows]
    assert (seen[0]["obs_normalizer.mean"], seen[0]["obs_normalizer.variance"]) == (1002, 2)
    assert agent.num_timesteps == 15 + 2 * rows and not caplog.messages


def test_a_budget_in_episodes_ends_training_and_spans_the_schedules():
    def rates(agent, *budget, **more):
        return [report["learning_rate"] for report in agent.iterate(*budget, **more)]

    agent = partial(make, "a2c", lambda: Counter(4), learning_rate="lin_1")
    assert rates(agent(), total_episodes=128) == [1, 0.75, 0.5, 0.25]
    assert rates(agent(batch_episodes=5), total_episodes=10) == [1, 0.5]
    assert rates(agent(total_episodes=128), total_episodes=33) == [1, 0.75]
    assert (
        rates(agent(), 2 * ROWS, total_episodes=128)
        == rates(agent(), 10 * ROWS, total_episodes=64)
        == [1, 0.5]
    )


@pytest.mark.parametrize("budget", [{}, {"total_episodes": 0}, {"total_episodes": 1.5}])
def test_a_budget_is_a_count(budget):
    with pytest.raises(FastRLError, match=r"total_\w+ must be a whole number"):
        make("a2c").learn(**budget)


@pytest.mark.parametrize("setting", ["batch_episodes", "warmup_episodes"])
def test_endless_episodes_end_with_the_budget(setting, caplog):
    options = {setting: 6, "n_envs": 2, "normalize_obs": True, "batch_size": 1024, **UNLIMITED}
    agent = make("ppo", partial(Counter, -1), **options).learn(2500)
    assert 2500 <= agent.num_timesteps <= 2500 + 256
    assert "budget of timesteps is spent, so 2 episodes had to be truncated" in caplog.text


def test_an_episode_that_the_budget_ends_is_truncated_at_its_last_observation(monkeypatch):
    monkeypatch.setattr(whole_episodes, "_LONGEST_PAST_THE_BUDGET_WITHOUT_A_LIMIT", 20)
    env = in_turn(Counter(-1), Counter(7, "truncated", offset=1000), Counter(3))
    agent, heard, seen = make("a2c", env, n_envs=3, batch_episodes=3, **UNLIMITED), Listener(), []
    monkeypatch.setattr(algorithm_of(agent), "update", lambda batch, _: seen.append(batch) or {})
    agent.learn(30, heard)
    (rollout,), length = seen, heard.episodes[0].length
    assert [(e.total_reward, e.terminated) for e in heard.episodes] == [
        (length, False),
        (7, False),
        (3, True),
    ]
    finals = zip(rollout.truncated_indices.tolist(), rollout.final_observations[:, 0], strict=True)
    assert dict(finals) == {length - 1: length, length + 6: 1007}
    assert rollout.buffer["truncated"].nonzero()[:, 0].tolist() == [length - 1, length + 6]
