"""What an agent says about the settings that it takes from a preset."""

import dataclasses

import gymnasium
import pytest

import fastrl
from fastrl._config.preset_tables import PRESETS
from fastrl._config.presets import find_preset
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for

from support.commands import train
from support.internals import settings_of


@pytest.mark.parametrize(
    ("kind", "env", "tuned"),
    [
        (fastrl.PPO, "LunarLander-v3", {"n_steps": 64, "gamma": 0.9}),
        (fastrl.A2C, "CartPole-v1", {"net_arch": [8]}),
        (fastrl.SAC, "Pendulum-v1", {"buffer_size": 100}),
    ],
)
def test_a_tuned_agent_lists_exactly_what_its_preset_changed(kind, env, tuned, caplog):
    with_preset = settings_of(kind(env, **tuned))
    (message,) = caplog.messages
    without = settings_of(kind(env, preset=False, **tuned))
    assert "preset=False" in message and len(caplog.messages) == 1
    for field in dataclasses.fields(without):
        value = getattr(with_preset, field.name)
        if value == getattr(without, field.name):
            assert f" {field.name}=" not in message
        elif field.name != "preset":
            assert f" {field.name}={list(value) if isinstance(value, tuple) else value}" in message


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"seed": 3, "device": "cpu", "threads": 1, "total_timesteps": 4096}),
        ("CartPole-v1", {"variant": "ewma"}),
        ("CartPole-v1", {"gamma": 0.9, "preset": True}),
        (lambda: gymnasium.make("CartPole-v1"), {"gamma": 0.9}),
    ],
)
def test_nothing_is_said_when_no_preset_can_surprise(env, settings, caplog):
    fastrl.PPO(env, **settings)
    assert not caplog.messages


@pytest.mark.usefixtures("scratch_folder")
def test_a_tuned_run_lists_what_its_preset_filled_in(capsys):
    flags = "--env CartPole-v1 --total-timesteps 2048 --eval-episodes 0"
    assert train(f"{flags} --gamma 0.9 --run-dir tuned") == 0
    output, errors = capsys.readouterr()
    (line,) = [line for line in output.splitlines() if "filled in" in line]
    assert "learning_rate=lin_" in line and "gamma=" not in line and not errors
    assert train("--init-from tuned --algo a2c --eval-episodes 0 --total-timesteps 80") == 0
    assert "filled in" in capsys.readouterr().out
    for others in ("--seed 1", "--gamma 0.9 --no-preset"):
        assert train(f"{flags} {others}") == 0
        assert "filled in" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("algo", ["ppo", "trpo", "sac"])
def test_both_versions_of_a_mujoco_task_have_one_preset(algo):
    ids = [env for env in PRESETS[algo] if env.startswith(("Hopper", "Half", "Walker", "Ant"))]
    assert "HalfCheetah-v5" in ids
    for env in ids:
        assert PRESETS[algo][env[:-1] + "4"] == PRESETS[algo][env[:-1] + "5"]
        ALGORITHM_SETTINGS[algo](**parse_for(algo, PRESETS[algo][env].settings))


@pytest.mark.parametrize(
    ("given", "recomputes"),
    [
        ({}, True),
        ({"shared_trunk": True}, True),
        ({"critic_learning_rate": 1e-3}, False),
        ({"baseline": "linear"}, False),
        ({"central_critic": True}, False),
    ],
)
def test_a_preset_leaves_out_recompute_advantage_for_a_separate_critic(given, recomputes):
    given = parse_for("ppo", given)
    preset = parse_for("ppo", find_preset("ppo", "Walker2d-v4", given).settings)
    assert ALGORITHM_SETTINGS["ppo"](**preset | given).recompute_advantage == recomputes


@pytest.mark.parametrize(("workers", "envs"), [(0, 4), (2, 4), (8, 8), (12, 12)])
def test_a_preset_has_an_instance_for_each_worker_process(workers, envs):
    assert find_preset("ppo", "Hopper-v5", {"env_workers": workers}).settings["n_envs"] == envs


@pytest.mark.parametrize(
    ("given", "steps_and_shift"),
    [
        ({}, (32, -0.08)),
        ({"normalize_reward": True}, (32, -0.08)),
        ({"n_envs": 16}, (128, None)),
        ({"n_steps": 1024}, (128, None)),
        ({"reward_scale": 10}, (128, None)),
        ({"env_wrapper": "gymnasium.wrappers.NormalizeReward"}, (128, None)),
    ],
)
def test_other_rollouts_or_rewards_get_the_landers_fallback_preset(given, steps_and_shift):
    settings = find_preset("ppo", "LunarLander-v3", parse_for("ppo", given)).settings
    assert (settings["n_steps"], settings.get("reward_shift")) == steps_and_shift
