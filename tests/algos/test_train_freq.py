"""`train_freq` with a unit, as in Stable-Baselines3."""

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl import FastRLError
from fastrl._algos.common import off_policy
from fastrl._config.registry import parse_for

from support.commands import assert_same_run, read_rows, train
from support.internals import settings_of
from support.off_policy import CONTINUOUS, make
from support.toy_envs import same_tensors


class Lengthening(gymnasium.Env):
    """Its episodes take 3, 4, 5, ... steps, and end by termination and truncation in turn."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    length = 3

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends, is_odd = self.steps == self.length, self.length % 2 == 1
        self.length += ends
        return np.zeros(1, np.float32), 1.0, ends and is_odd, ends and not is_odd, {}


def training_times(agent, timesteps):
    """The number of gradient steps at each timestep that has any."""
    reports = agent.iterate(timesteps)
    return {r["timesteps"]: r["gradient_steps"] for r in reports if r["gradient_steps"]}


@pytest.mark.parametrize(
    ("written", "parsed"),
    [
        (4, 4),
        ((4, "step"), 4),
        ("4 steps", 4),
        ([2, "Episode"], (2, "episode")),
        ("(2, 'episode')", (2, "episode")),
    ],
)
def test_the_unit_may_be_written_in_several_ways(written, parsed):
    assert parse_for("sac", {"train_freq": written}) == {"train_freq": parsed}


@pytest.mark.parametrize("written", [(0, "episode"), (1, "epoch"), (1.5, "step"), (), "episode"])
def test_other_values_are_refused(written):
    with pytest.raises(FastRLError, match="train_freq must be"):
        parse_for("sac", {"train_freq": written})


@pytest.mark.parametrize(
    ("member", "episodes", "gradient_steps", "learning_starts", "expected"),
    [
        ("sac", 1, -1, 0, {3: 3, 7: 4, 12: 5, 18: 6, 25: 7}),
        ("td3", 2, -1, 0, {7: 7, 18: 11}),
        ("ddpg", 1, 2, 7, {12: 2, 18: 2, 25: 2}),
        ("sac", 1, -1, 11, {12: 5, 18: 6, 25: 7}),
    ],
)
def test_the_agent_trains_when_the_episodes_end(
    member, episodes, gradient_steps, learning_starts, expected
):
    agent = make(
        member,
        Lengthening,
        n_envs=1,
        max_episode_steps=None,
        report_steps=1,
        train_freq=(episodes, "episode"),
        gradient_steps=gradient_steps,
        learning_starts=learning_starts,
    )
    assert training_times(agent, 27) == expected


@pytest.mark.parametrize("member", CONTINUOUS)
def test_an_agent_that_is_saved_within_an_episode_continues_exactly(member, tmp_path):
    settings = {"n_envs": 1, "train_freq": (2, "episode"), "gradient_steps": -1}
    make(member, **settings).learn(31).save(tmp_path / "agent.safetensors")
    resumed = fastrl.load(tmp_path / "agent.safetensors").learn(29)
    assert same_tensors(resumed.state_dict(), make(member, **settings).learn(60).state_dict())


@pytest.mark.usefixtures("scratch_folder")
def test_a_run_keeps_the_unit():
    flags = "--algo sac --env Pendulum-v1 --train-freq 1 episode --max-episode-steps 7"
    flags += " --net-arch 8 --buffer-size 50 --learning-starts 0 --eval-episodes 0"
    assert train(f"{flags} --total-timesteps 30 --run-dir run") == 0
    assert [row["gradient_steps"] for row in read_rows("run")] == [28]
    assert train("--config run/config.toml --run-dir again") == 0
    assert_same_run("run", "again")
    assert train("--resume run --train-freq 1 episode --total-timesteps 35") == 0
    assert [row["gradient_steps"] for row in read_rows("run")] == [28, 7]
    assert train("--init-from run --train-freq 5 --run-dir in_steps") == 0


def test_episodes_need_one_instance_which_a_preset_allows_for():
    with pytest.raises(FastRLError, match="needs one environment instance"):
        make("sac", train_freq=(1, "episode"), n_envs=2)
    settings = settings_of(fastrl.TD3("Pendulum-v1", train_freq=(1, "episode"), buffer_size=50))
    assert (settings.n_envs, settings.gradient_steps) == (1, -1)


def test_an_episode_that_does_not_end_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(off_policy, "_LONG_WAIT_STEPS", 20)
    make("sac", n_envs=1, train_freq=(1, "episode"), max_episode_steps=99).learn(40)
    (message,) = caplog.messages
    assert "no episode has ended in 20 steps" in message
