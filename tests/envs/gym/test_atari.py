"""Atari's standard preprocessing, on each simulator and through an agent's whole life."""

import importlib.util
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

import fastrl
from fastrl import FastRLError
from fastrl._config.registry import parse_for
from fastrl._envs.factory import EnvRequest
from fastrl._envs.gym import atari, atari_batch
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import resolve
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._training.checkpoint.format import Snapshot

from support.commands import fastrl_command, read_json, train
from support.internals import counters_of, env_factory_of, policy_of, settings_of, snapshot_of

ale_py = pytest.importorskip("ale_py")
pytestmark = pytest.mark.slow

PONG, BREAKOUT, INVADERS = "ALE/Pong-v5", "BreakoutNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"
# Orthogonal weights would take longer than the tests themselves.
SMALL = {"n_envs": 1, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "ortho_init": False}
SMALL |= {"threads": 1}
NOOP, FIRE = 0, 1


@pytest.fixture(params=["ale", "envpool", "gymnasium"])
def backend(request):
    if request.param == "envpool":
        pytest.importorskip("envpool")
    return request.param


def opened(env_id, backend, count=1, **settings):
    settings |= {"atari_preprocessing": True, "env_backend": backend}
    factory = choose_env_factory(env_id, settings)
    envs = factory.make(count, EnvRequest(StepCodec(factory.spaces)))
    envs.reset(0)
    return envs


class Reference:
    """The bare emulator, with the preprocessing written out."""

    def __init__(self, game, noops):
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(str(ale_py.roms.get_rom_path(game)))
        self.ale.reset_game()
        for _ in range(noops):
            self.ale.act(NOOP)
        self.score = self.steps = 0

    def step(self, action):
        screens, reward = [], 0
        for _ in range(4):
            reward += self.ale.act(self.ale.getMinimalActionSet()[action])
            screens.append(self.ale.getScreenGrayscale())
        self.score, self.steps = self.score + reward, self.steps + 1
        # 210 x 160 pixels become 420 x 3360, which divide evenly into 84 x 84 blocks.
        rows = np.maximum(*screens[2:]).repeat(2, 0).reshape(84, 5, 160).mean(1)
        return rows.repeat(21, 1).reshape(84, 84, 40).mean(2).ravel(), reward


def test_a_game_equals_the_bare_emulators_through_all_its_lives(backend, monkeypatch):
    for module in (atari, atari_batch):
        monkeypatch.setattr(module, "MOST_NOOPS", 1)
    # ale-py draws from 0 up to one less than the most, and the others from 1 up to the most.
    envs, reference = opened(BREAKOUT, backend), Reference("breakout", int(backend != "ale"))
    b, rng, lives_ended, scores = envs.buffers, np.random.default_rng(3), 0, []
    frame, _ = reference.step(FIRE)
    while not reference.ale.game_over():
        assert np.abs(b.observations[0] - frame).max() <= 0.51
        lives, action = reference.ale.lives(), rng.integers(4)
        envs.step(np.array([action]))
        frame, reward = reference.step(action)
        assert (b.valid[0], b.rewards[0], b.truncated[0]) == (True, reward, False)
        assert b.terminated[0] == (reference.ale.lives() < lives)
        scores += envs.scorekeeper.take()
        if b.terminated[0] and not reference.ale.game_over():
            lives_ended += 1
            assert np.abs(b.final_observations[0] - frame).max() <= 0.51
            frame, _ = reference.step(FIRE)
            if backend != "gymnasium":
                envs.step(np.array([NOOP]))
                assert not b.valid[0]
    assert reference.score > 0
    assert lives_ended == 4
    assert [score.is_game_over for score in scores] == [False] * 4 + [True]
    assert scores[-1].totals == (reference.score, reference.steps)
    envs.close()


@pytest.mark.parametrize(
    ("backend", "limit"),
    [("ale", 1), ("ale", 5), ("gymnasium", 1), ("envpool", 5)],
    indirect=["backend"],
)
def test_a_time_limit_truncates_whole_games(backend, limit):
    envs, ends = opened(PONG, backend, max_episode_steps=limit), []
    for _ in range(12):
        envs.step(np.array([NOOP]))
        assert not envs.buffers.terminated[0]
        ends += [bool(envs.buffers.valid[0])] * int(envs.buffers.truncated[0])
    scores = envs.scorekeeper.take()
    assert len(ends) == len(scores) >= 2
    assert all(ends)
    assert {score.totals for score in scores} == {(0, limit)}
    envs.close()


def test_a_seed_decides_the_games_and_the_instances_differ():
    envs, seen = opened(PONG, "ale", 2), []
    for _ in range(2):
        if seen:
            envs.reset(0)
        for action in [2, 3] * 10:
            envs.step(np.array([action] * 2))
        seen.append(envs.buffers.observations.copy())
    assert np.array_equal(*seen)
    assert not np.array_equal(*seen[0])
    envs.close()


def test_training_clips_rewards_and_every_score_is_raw(caplog):
    settings = SMALL | {"n_steps": 160, "batch_size": 160, "cnn": False, "net_arch": []}
    agent = fastrl.PPO(INVADERS, env_kwargs={"max_num_frames_per_episode": 600}, **settings)
    assert (settings_of(agent).frame_stack, settings_of(agent).reward_clip) == (4, 1)
    (report,) = agent.iterate(1)
    ((score, length),) = counters_of(agent).recent
    # Each invader is worth a multiple of 5.
    assert (score > 0, score % 5, length) == (True, 0, 150)
    assert report["episode_return"] == score
    caplog.clear()
    result = fastrl.evaluate(agent, episodes=1, deterministic=False)
    assert (result.mean > 0, result.mean % 5, result.lengths[0]) == (True, 0, 150)
    assert not caplog.text


def test_a_run_says_what_it_does_and_needs_nothing_more_later(tmp_path, capsys):
    run = tmp_path / "run"
    small = "--n-envs 1 --n-steps 8 --batch-size 8 --n-epochs 1 --no-ortho-init --eval-episodes 1"
    small += " --threads 1"
    assert not train(
        f"--env {PONG} {small} --max-episode-steps 6 --total-timesteps 4 --run-dir {run}"
    )
    said = " ".join("".join(capsys.readouterr()).split())
    assert "env_backend ale" in said
    assert "Atari preprocessing: grey 84 x 84 frames in stacks of 4" in said
    assert "1,687,719 trainable parameters" in said  # As in Stable-Baselines3's CnnPolicy.
    assert not train(f"--resume {run} --total-timesteps 10")
    assert read_json(run / "summary.json")["env_backend"] == "ale"
    assert not fastrl_command(f"eval {run} --episodes 1")
    assert "mean length 6.0" in capsys.readouterr().out
    image = pytest.importorskip("PIL.Image")
    assert not fastrl_command(f"play {run} --episodes 1 --video {tmp_path / 'pong.gif'}")
    assert image.open(tmp_path / "pong.gif").size == (160, 210)
    loaded = fastrl.load(run)
    assert settings_of(loaded).ent_coef == 0.01
    result = fastrl.evaluate(loaded, "PongNoFrameskip-v4", episodes=1, max_episode_steps=3)
    assert result.lengths[0] == 4  # The press of FIRE is a step of the game.


RAW = SMALL | {"cnn": False, "net_arch": []}


def test_a_checkpoint_from_before_the_setting_keeps_its_raw_frames(tmp_path, caplog):
    limit = {"max_num_frames_per_episode": 40}
    agent = fastrl.PPO(f"ale_py:{PONG}", atari_preprocessing=False, env_kwargs=limit, **RAW)
    record, tensors = snapshot_of(agent)
    settings = {n: v for n, v in record["settings"].items() if n != "atari_preprocessing"}
    file = tmp_path / "raw.safetensors"
    file.write_bytes(Snapshot(record | {"settings": settings}, tensors).to_bytes({}))
    loaded = fastrl.load(file).learn(1)
    assert env_factory_of(loaded).spaces[0].shape == (210, 160, 3)
    assert env_factory_of(loaded).has_time_limit
    assert fastrl.evaluate(loaded, episodes=1).lengths[0] == 10
    assert "preprocessing" not in caplog.text
    assert not train(
        f"--init-from {file} --total-timesteps 1 --eval-episodes 0 --run-dir {tmp_path}/r"
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env_backend": "gymnasium"}, "env_backend is gymnasium"),
        ({"env_kwargs": {"obs_type": "ram"}}, "env_kwargs set obs_type"),
        ({"env_kwargs": {"frameskip": 1}}, "env_kwargs set frameskip"),
        ({"env_wrapper": [gymnasium.wrappers.GrayscaleObservation]}, "env_wrapper is set"),
    ],
)
def test_a_user_with_their_own_plans_keeps_raw_frames_and_is_told(settings, reason, caplog):
    settled = atari.settle_preprocessing(PONG, settings, has_modules=False)
    assert f"does not get the standard Atari preprocessing, since {reason}" in caplog.text
    assert settled == settings | {"atari_preprocessing": False}
    assert not atari.gets_preprocessing(PONG, settings)


def test_an_encoder_for_raw_frames_still_gets_them(caplog):
    agent = fastrl.PPO(PONG, encoder=torch.nn.Flatten(), **RAW)
    assert "since your own modules read the frames" in caplog.text
    assert policy_of(agent).layout.frame_stack.input_shape == (210, 160, 3)
    assert settings_of(agent).ent_coef == 0  # The preset is not for raw frames.


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"env_kwargs": {"difficulty": 1}}, (84, 84)),
        ({"env_wrapper": [gymnasium.wrappers.FlattenObservation]}, (84 * 84,)),
    ],
)
def test_what_no_batch_can_do_runs_on_single_environments(settings, shape):
    factory = choose_env_factory(PONG, parse_for("ppo", {"atari_preprocessing": True, **settings}))
    assert (factory.backend, factory.spaces[0].shape) == ("gymnasium", shape)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"atari_preprocessing": True}, "needs one of ale-py's ids.*not CartPole"),
        ("CartPole-v1", {"env_backend": "ale"}, "only Atari games with atari_preprocessing"),
        (PONG, {"env_backend": "native"}, "take ale, envpool or gymnasium"),
        (PONG, {"env_backend": "ale", "env_workers": 1}, "since env_workers"),
        (PONG, {"env_backend": "ale", "env_kwargs": {"mode": 1}}, "single environment takes mode"),
        (PONG, {"atari_preprocessing": True, "env_kwargs": {"frameskip": 3}}, "frameskip to 3"),
        (PONG, {"env_kwargs": {"max_num_frames_per_episode": -1}}, "max_num_frames_per_episode"),
        (PONG, {"env_kwargs": {"repeat_action_probability": 2}}, "repeat_action_probability"),
        (PONG, {"env_kwargs": {"colour": 1}}, "env_kwargs do not fit"),
        ("ALE/Pongg-v5", {}, "did you mean ALE/Pong-v5"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.PPO(env, **settings)


def test_a_missing_ale_py_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "ale_py")
    monkeypatch.delitem(gymnasium.registry, PONG)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(FastRLError, match="pip install ale-py"):
        resolve(PONG, {})


def test_an_id_needs_no_import_of_ale_py():
    script = f"from fastrl._envs.registry import resolve; print(resolve({BREAKOUT!r}, {{}}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == BREAKOUT
