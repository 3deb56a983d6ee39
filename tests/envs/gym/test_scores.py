"""Reports and evaluation give a game's own score, whatever wrappers do to its lives and rewards."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import fastrl
from fastrl import FastRLError
from fastrl._training import evaluation

from support.games import LENGTH, SCORE, Arcade, Lives, game
from support.internals import counters_of
from support.on_policy import Listener
from support.toy_envs import Counter, same_tensors

SMALL = {"preset": False, "n_steps": 40, "batch_size": 40, "n_epochs": 1, "net_arch": [4]}


class FlaggedLives(Lives):
    flag = "was_real_done"


class Stages(Lives):
    """Nothing in its name or attributes suggests lives."""


class OwnRecorder(gymnasium.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {"episode": {"r": SCORE, "l": LENGTH}} if rest[2] else info


class EndsEarly(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward / 7, self.unwrapped.steps == 5, truncated, info


def monitor(env):
    return pytest.importorskip("stable_baselines3.common.monitor").Monitor(env)


def trained(env, timesteps=80, callback=None, **settings):
    """Returns the agent, and the set of the returns and lengths that it reports the mean of."""
    settings = SMALL | settings
    if "batch_episodes" in settings:
        del settings["n_steps"]
    agent = fastrl.PPO(env, **settings).learn(timesteps, callback)
    return agent, set(counters_of(agent).recent)


def evaluated(agent, *env, **options):
    result = fastrl.evaluate(agent, *env, episodes=5, n_envs=2, **options)
    return set(zip(result.returns.tolist(), result.lengths.tolist(), strict=True))


@pytest.mark.parametrize("outer", [Lives, FlaggedLives, Stages])
@pytest.mark.parametrize(
    "recorder",
    [wrappers.RecordEpisodeStatistics, OwnRecorder, pytest.param(monitor, marks=pytest.mark.slow)],
)
def test_whole_unclipped_games_are_reported_and_evaluated(outer, recorder):
    agent, reported = trained(partial(game, outer, recorder), n_envs=2)
    assert reported == evaluated(agent) == {(SCORE, LENGTH)}


@pytest.mark.parametrize(
    "settings",
    [
        {"frame_stack": 2},
        {"batch_episodes": 4},
        pytest.param({"env_workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_every_way_of_collecting_reports_games(settings):
    agent, reported = trained(game, n_envs=2, **settings)
    assert reported == evaluated(agent) == {(SCORE, LENGTH)}
    agent.close()


def test_an_off_policy_agent_reports_games():
    agent = fastrl.SAC(game, preset=False, n_envs=2, net_arch=[4], learning_starts=100)
    report = list(agent.iterate(60))[-1]
    assert (report["episode_return"], report["episode_length"]) == (SCORE, LENGTH)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("as_list", [False, True])
def test_a_vector_environment_gives_games_in_every_mode(mode, as_list):
    envs = SyncVectorEnv([partial(game, FlaggedLives)] * 2, autoreset_mode=mode)
    agent, reported = trained(wrappers.vector.DictInfoToList(envs) if as_list else envs)
    assert reported == evaluated(agent) == {(SCORE, LENGTH)}


@pytest.mark.slow
def test_an_asynchronous_vector_environment_gives_games():
    envs = AsyncVectorEnv([partial(game, FlaggedLives)] * 2)
    agent, reported = trained(envs)
    assert reported == evaluated(agent) == {(SCORE, LENGTH)}
    envs.close()


def test_a_recorder_around_a_vector_environment_is_read():
    envs = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Arcade] * 2))
    agent, reported = trained(wrappers.vector.TransformReward(envs, np.sign))
    assert reported == evaluated(agent) == {(SCORE, LENGTH)}


def test_a_game_that_a_reset_cannot_restart_is_announced(caplog):
    agent, _ = trained(SyncVectorEnv([game] * 2), 1)
    assert evaluated(agent) == {(SCORE, LENGTH)}
    assert "does not start a new game" in caplog.text


@pytest.mark.parametrize("recorder", [wrappers.RecordEpisodeStatistics, OwnRecorder])
def test_an_untrained_agent_is_evaluated_on_games(recorder):
    assert evaluated(fastrl.PPO(partial(game, Lives, recorder), **SMALL)) == {(SCORE, LENGTH)}


def test_lives_reported_before_the_first_score_are_forgotten():
    agent = fastrl.PPO(game(Stages, OwnRecorder), **SMALL | {"n_steps": 8, "batch_size": 8})
    assert [report["episode_return"] for report in agent.iterate(16)] == [4, SCORE]


def test_without_a_recorder_the_lives_are_added_up():
    agent, reported = trained(lambda: FlaggedLives(Arcade()))
    assert reported == evaluated(agent) == {(12, LENGTH)}


def test_learning_and_callbacks_still_go_by_lives():
    heard = Listener()
    recorded, _ = trained(game, 40, heard, n_envs=1)
    plain, _ = trained(lambda: Lives(Arcade()), 40, n_envs=1)
    assert same_tensors(recorded.state_dict(), plain.state_dict())
    assert [episode.total_reward for episode in heard.episodes] == [4] * 10
    assert counters_of(recorded).episodes == 10


@pytest.mark.parametrize("outer", [Lives, FlaggedLives])
def test_a_limit_gives_the_score_so_far_of_a_new_game(outer):
    agent, _ = trained(game(outer))
    assert evaluated(agent, max_episode_steps=6) == {(42, 6)}


@pytest.mark.parametrize("mode", [None, "whole episodes", *AutoresetMode])
def test_an_episode_that_an_outer_wrapper_ends_is_not_a_life(mode):
    make = partial(game, EndsEarly)
    env = SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode in list(AutoresetMode) else make
    agent, reported = trained(env, **({"batch_episodes": 2} if mode == "whole episodes" else {}))
    # A reset within the step wipes the recorder before it can be read.
    assert reported == evaluated(agent) == {(5 if mode is AutoresetMode.SAME_STEP else 35, 5)}


def test_a_time_limit_outside_the_recorder_ends_the_game():
    agent, reported = trained(partial(game, gymnasium.Wrapper), max_episode_steps=3)
    assert reported == evaluated(agent) == {(21, 3)}


@pytest.mark.parametrize("record", [3, None, {"r": "a", "l": 1}, {"r": np.nan, "l": 1}, {"x": 1}])
def test_other_things_under_the_key_are_not_scores(record):
    class Numbered(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"episode": record}

    agent, reported = trained(Numbered, n_envs=1)
    assert reported == evaluated(agent) == {(3, 3)}


def test_endless_lives_under_a_time_limit_are_an_error(monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_LIVES", 1)
    with pytest.raises(FastRLError, match="has gone on through"):
        evaluated(fastrl.PPO(game, **SMALL))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(precision lowered|seeds are fixed)")
def test_envpools_lives_and_clipping_leave_the_score_alone():
    envpool = pytest.importorskip("envpool")
    options = {"episodic_life": True, "reward_clip": True, "img_height": 4, "img_width": 4}
    pool = envpool.make("SpaceInvaders-v5", env_type="gymnasium", stack_num=1, **options)
    scores, running, lives = [], 0.0, 0

    class Watcher(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            nonlocal running, lives
            *rest, info = pool.step(actions)
            running, lives = running + info["reward"][0], lives + rest[2][0]
            if info["terminated"][0]:
                scores.append(running)
                running = 0.0
            return *rest, info

    agent, _ = trained(Watcher(pool), 1, n_steps=1200, batch_size=1200)
    assert [total for total, _ in counters_of(agent).recent] == scores
    assert lives >= 3 * len(scores) > 0
    running = 0.0
    assert fastrl.evaluate(agent, episodes=1, deterministic=False).mean == scores[-1] > 20
