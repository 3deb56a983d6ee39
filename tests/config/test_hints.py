"""What an error suggests in place of a name that is not a setting."""

import pytest

import fastrl
from fastrl import FastRLError
from fastrl._config import hints
from fastrl._config.fields import names_of
from fastrl._config.registry import ANY_ALGORITHM, parse_for
from fastrl._config.run import RunSettings, TaskSettings

from support.commands import refusal


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("lr", "; did you mean learning_rate?"),
        ("num_envs", "; did you mean n_envs?"),
        ("lam", "; did you mean gae_lambda?"),
        ("leraning_rate", "; did you mean learning_rate?"),
        ("envs", "; did you mean n_envs?"),
        ("n_lstm_layers", "; fastrl has no stacked or shared LSTM layers"),
        ("tensorboard_log", "; pass tensorboard to fastrl.train, and not to the agent"),
        ("use_amp", ""),
        ("clip_actions", ""),
        ("polyak", ""),
        ("replay_size", ""),
    ],
)
def test_a_hint_names_what_was_meant_or_nothing(name, hint):
    with pytest.raises(FastRLError) as caught:
        parse_for("ppo", {name: 1})
    assert str(caught.value) == f"unknown setting {name!r}{hint}"


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("train --lr 1e-3", "--lr; did you mean --learning-rate?"),
        ("train --n_timesteps=9", "--n_timesteps; did you mean --total-timesteps?"),
        ("train --full-std", "for gSDE, and keeps Stable-Baselines3's default"),
        ("train --polyak 0.99", "give 1 - polyak as --tau"),
        ("train --no-presets", "did you mean --no-preset?"),
        ("eval run --n-eval-episodes 3", "did you mean --episodes?"),
        ("eval run --lr 1", "unknown setting --lr"),
    ],
)
def test_a_flags_hint_is_a_flag_of_that_command(arguments, ending, capsys):
    assert refusal(arguments, capsys).endswith(ending)


def test_the_tables_of_hints_agree_with_the_settings():
    settings = {
        n for schema in (ANY_ALGORITHM, RunSettings, TaskSettings) for n in names_of(schema)
    }
    assert set(hints._OTHER_NAMES) - settings == {"config", "episodes"}
    missing = {name for names in hints._MISSING_FEATURES.values() for name in names}
    assert not settings & {*missing, *hints._ADVICE}


class StepCallback:
    init_callback = on_step = None


class VecEnv:
    step_wait = env_method = None


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fastrl.PPO("MlpPolicy", "CartPole-v1"), "no policy argument"),
        (lambda: fastrl.PPO("MlpLstmPolicy", env="CartPole-v1"), "no policy argument"),
        (lambda: fastrl.SAC(policy="CnnPolicy", env="Pendulum-v1"), "no policy argument"),
        (lambda: fastrl.PPO("CartPole-v1", verbose=1), "'verbose'"),
        (lambda: fastrl.PPO("CartPole-v1", policy_kwargs={}), "'policy_kwargs'.* net_arch"),
        (lambda: fastrl.TD3("Pendulum-v1", action_noise=None), r"did you mean noise_type\? To"),
        (lambda: fastrl.PPO(VecEnv()), "env is a VecEnv"),
        (lambda: fastrl.PPO("CartPole-v1").learn(1, log_interval=1), "'log_interval'"),
        (lambda: fastrl.PPO("CartPole-v1").learn(1, StepCallback()), "at every step"),
    ],
)
def test_a_call_for_stable_baselines3_points_to_its_classes(call, cause):
    with pytest.raises(FastRLError, match=f"{cause}.*fastrl.sb3"):
        call()
