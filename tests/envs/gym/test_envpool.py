import json

import numpy as np
import pytest

import fastrl
from fastrl import PPO, FastRLError
from fastrl._cli.main import main

from support.internals import collect, counters_of, env_factory_of
from support.toy_envs import same_tensors

envpool = pytest.importorskip("envpool")
SMALL = {"preset": False, "n_envs": 2, "n_steps": 12, "batch_size": 8, "n_epochs": 1}
POOLED = {**SMALL, "env_backend": "envpool"}


@pytest.mark.filterwarnings("ignore:.*(precision lowered|seeds are fixed)")
@pytest.mark.parametrize("own_pool", [False, True])
def test_the_reset_step_is_not_a_transition(own_pool):
    if own_pool:
        pool = envpool.make("Pendulum-v1", env_type="gymnasium", num_envs=2, max_episode_steps=3)
        agent = PPO(pool, **SMALL)
    else:
        agent = PPO("Pendulum-v1", max_episode_steps=3, **POOLED)
    rollout = collect(agent)
    assert env_factory_of(agent).backend == "envpool" and agent.num_timesteps == 18
    assert rollout.buffer["valid"][:, 0].tolist() == [True, True, True, False] * 3
    assert rollout.truncated_indices.tolist() == [4, 5, 12, 13, 20, 21]
    assert np.array_equal(rollout.final_observations[:2], rollout.buffer["observations"][3])
    assert {length for _, length in counters_of(agent).recent} == {3}


def test_the_seed_decides_the_run():
    first, again, other = (
        PPO("BipedalWalker-v3", seed=seed, threads=threads, **POOLED).learn(48).state_dict()
        for seed, threads in ((0, 1), (0, 2), (1, 1))
    )
    assert same_tensors(first, again) and not same_tensors(first, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "judge"), [("CartPole-v1", "gymnasium"), ("Pong-v5", "envpool")]
)
def test_evaluation_is_on_gymnasiums_where_it_has_the_id(env_id, judge, tmp_path):
    flags = f"--env {env_id} --env-backend envpool --n-envs 2 --n-steps 8 --batch-size 16"
    flags += " --total-timesteps 16 --max-episode-steps 20 --net-arch 4 --eval-episodes 2"
    assert main(["train", *flags.split(), f"--run-dir={tmp_path}"]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["env_backend"], summary["eval_env_backend"]) == ("envpool", judge)
    assert fastrl.evaluate(fastrl.load(tmp_path), episodes=2).mean == summary["eval_return_mean"]


def test_a_missing_simulator_for_evaluation_is_announced_or_refused(monkeypatch, caplog):
    def refuse(*arguments):
        raise FastRLError("it needs MuJoCo")

    monkeypatch.setattr("fastrl._envs.gym.factory.GymnasiumFactory", refuse)
    settings = {**POOLED, "max_episode_steps": 5}
    assert fastrl.evaluate(PPO("Hopper-v4", **settings), episodes=3).lengths.tolist() == [5] * 3
    assert "needs MuJoCo); using EnvPool's instead" in caplog.text
    with pytest.raises(FastRLError, match="strict"):
        fastrl.evaluate(PPO("Hopper-v4", strict=True, **settings))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("Pongg-v5", {}, "did you mean Pong-v5"),
        ("support.toy_envs:Counter-v0", {}, "EnvPool has no"),
        ("CartPole-v1", {"gravty": 1}, "do not fit EnvPool's CartPole-v1.*gravty"),
        ("CartPole-v1", {"batch_size": 1}, "sets EnvPool's batch_size itself"),
    ],
)
def test_what_envpool_lacks_is_named(env_id, kwargs, message):
    with pytest.raises(FastRLError, match=message):
        PPO(env_id, env_kwargs=kwargs, **POOLED)


def test_make_gives_batched_spaces_seeds_and_checked_actions():
    envs = fastrl.envs.make("CartPole-v1", 3, "envpool")
    with pytest.raises(FastRLError, match="needs a reset"):
        envs.step([0, 0, 0])
    first = envs.reset(seed=4)[0]
    assert first in envs.observation_space and np.array_equal(first, envs.reset(seed=4)[0])
    for actions, message in (([0, 2, 0], "environment 1"), ([0, 0], "shape")):
        with pytest.raises(FastRLError, match=message):
            envs.step(actions)
    assert envs.step(envs.action_space.sample())[1].tolist() == [1, 1, 1]
