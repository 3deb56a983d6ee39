import math
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fastrl import PPO, Callback, FastRLError

from support.toy_envs import Counter, Telling


class Diary(Callback):
    def __init__(self):
        self.events, self.episodes = [], []

    def on_episode_end(self, run, episode):
        self.events.append("episode")
        self.episodes.append(episode)
        run.record("length", episode.length)

    def on_update_end(self, run, report):
        self.events.append(("update", report["length"], run.agent.num_timesteps))

    def on_run_end(self, run):
        self.events.append("end")


def vector(mode):
    return SyncVectorEnv([Telling] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Telling, {}),
        (Telling, {"env_workers": 2}),
        (Telling, {"frame_stack": 2}),
        *((vector(mode), {}) for mode in AutoresetMode),
    ],
)
@pytest.mark.slow
def test_each_episode_arrives_with_its_last_info(env, settings):
    diary = Diary()
    agent = PPO(env, n_envs=2, n_steps=12, batch_size=24, **settings)
    (report, *_) = agent.iterate(1, diary)
    agent.close()
    assert len(diary.episodes) == report["episodes"] >= 6
    assert diary.events[-3:] == ["episode", ("update", 3, report["timesteps"]), "end"]
    first_seed = diary.episodes[0].info["seed"]
    for number, episode in enumerate(diary.episodes):
        assert (episode.env_index, episode.total_reward, episode.terminated) == (
            number % 2,
            3,
            True,
        )
        expected = {"seed": first_seed + number % 2, "steps": {"taken": 3 * (1 + number // 2)}}
        assert episode.info == expected


def test_native_episodes_are_those_of_the_report():
    diary = Diary()
    agent = PPO("CartPole-v1", n_envs=20, n_steps=40, batch_size=64, max_episode_steps=20)
    (report,) = agent.iterate(800, diary)
    assert np.mean([e.total_reward for e in diary.episodes]) == report["episode_return"]
    assert all(e.terminated or e.length == 20 for e in diary.episodes)
    assert {e.terminated for e in diary.episodes} == {True, False}
    assert {e.env_index for e in diary.episodes} == set(range(20))


def test_functions_add_metrics_and_stop_the_run():
    def measure(run, report):
        run.record("mean", np.float32(1))
        run.record("mean", report["updates"])
        report["set"], report["lost"] = np.float32(0.5), math.nan

    def stop(run, report):
        if report["mean"] == 2:
            run.stop()

    agent = PPO(Counter, n_steps=8)
    reports = list(agent.iterate(1e9, [measure, stop]))
    assert [(r["mean"], r["set"], r["lost"]) for r in reports][1:] == [
        (1.5, 0.5, None),
        (2, 0.5, None),
    ]
    assert agent.learn(64).num_timesteps == 4 * 64


def test_the_end_is_announced_after_an_exception_too():
    diary = Diary()
    with pytest.raises(ZeroDivisionError):
        PPO(Counter, n_steps=8).learn(640, [diary, lambda run, report: 1 / 0])
    assert diary.events.count("end") == 1


def record(name, value, run, report):
    run.record(name, value)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Diary, "an instance of fastrl.Callback"),
        ("stop", "a callback must be"),
        (partial(record, "x", [1, 2]), "one number"),
        (partial(record, "timesteps", 1), "built-in metric"),
        (lambda run, report: report.update(note="fine"), "one number"),
    ],
)
def test_misuse_is_named(callback, message):
    with pytest.raises(FastRLError, match=message):
        PPO(Counter, n_steps=8).learn(64, callback)
