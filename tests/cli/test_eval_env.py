"""A run's separate environment for evaluation, and what TensorBoard gets of its result."""

import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import fastrl

from support.commands import read_json, read_rows, refusal, train
from support.toy_envs import Counter, same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder", "one_thread")
SMALL = {"n_envs": 1, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [4]}
RUN = {"run_dir": "run", "eval_freq": 8, "eval_episodes": 2, "periodic_eval_episodes": 2}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in (SMALL | RUN).items())
FLAGS = FLAGS.replace("[4]", "4") + " --env Short-v0 --env-kwargs reward=2 --total-timesteps 8"


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, length in (("Short-v0", 3), ("Long-v0", 7)):
        spec = EnvSpec(name, Counter, kwargs={"length": length}, max_episode_steps=99)
        monkeypatch.setitem(gymnasium.registry, name, spec)


def scores():
    """Those of the periodic evaluations, and of the final one."""
    final = read_json("run/summary.json")["eval_return_mean"]
    return [*(row["eval_return_mean"] for row in read_rows("run")), final]


def agent(**settings):
    return fastrl.PPO("Short-v0", total_timesteps=16, **SMALL, **settings)


@pytest.mark.parametrize(
    ("flags", "name", "score"),
    [
        ("--eval-env Long-v0", "Long-v0", 7),
        ("--eval-env Long-v0 --eval-env-kwargs reward=5", "Long-v0", 35),
        ("--eval-env-kwargs length=4", "Short-v0", 8),
        ("--eval-env Long-v0 --env-wrapper gymnasium.wrappers.TimeLimit(5)", "Long-v0", 5),
    ],
)
def test_a_run_evaluates_there_and_remembers_it(flags, name, score):
    assert train(f"{FLAGS} {flags}") == train("--resume run --total-timesteps 16") == 0
    assert scores() == [score] * 3 and read_json("run/summary.json")["eval_env"] == name
    assert read_rows("run")[-1]["episode_return"] == 6


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_env": Counter(length=9)},
        {"eval_env": lambda: Counter(length=9)},
        {"eval_env": Counter, "eval_env_kwargs": {"length": 9}},
        {"eval_env": gymnasium.vector.SyncVectorEnv([lambda: Counter(length=9)] * 2)},
    ],
)
def test_a_python_object_must_be_given_again_to_resume(settings, capsys):
    trained = agent()
    fastrl.train(trained, **RUN, **settings)
    assert scores() == [9] * 3
    assert same_tensors(trained.state_dict(), agent().learn(16).state_dict())
    assert "it was a Python object" in refusal("train --resume run --total-timesteps 24", capsys)
    longer = fastrl.load("run", total_timesteps=24)
    fastrl.train(longer, resume="run", eval_env=settings["eval_env"])
    assert scores() == [9] * 4


def test_a_native_run_evaluates_with_other_arguments():
    trained = fastrl.PPO("Pendulum-v1", preset=False, total_timesteps=8, **SMALL)
    summary = fastrl.train(trained, **RUN, eval_env_kwargs={"g": 1.0})
    wanted = fastrl.evaluate(trained, lambda: gymnasium.make("Pendulum-v1", g=1.0), 2).mean
    assert summary["eval_env_backend"] == "gymnasium"
    assert scores() == [pytest.approx(wanted, rel=1e-4), wanted]
    assert wanted != fastrl.evaluate(trained, episodes=2).mean


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_env": "CartPole-v1"}, "eval_env cannot be used: .* observation space"),
        ({"eval_env": "Lonk-v0"}, "eval_env cannot be used: .* did you mean Long-v0"),
        ({"eval_env": 3}, "eval_env must be an id"),
        ({"eval_env_kwargs": {"size": 1}}, "eval_env_kwargs cannot be used: .*size"),
        ({"eval_env": Counter(), "eval_env_kwargs": {"length": 1}}, "has been made already"),
    ],
)
def test_a_bad_environment_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(fastrl.FastRLError, match=message):
        fastrl.train(agent(), **RUN, **settings)
    assert not Path("run").exists()


def test_warnings(caplog):
    fastrl.train(agent(), eval_env=Counter, eval_env_kwargs={"offset": (1,)}, eval_episodes=0)
    assert "eval_env has no effect" in caplog.text and "give them again" in caplog.text


def test_tensorboard_has_the_settings_and_the_final_evaluation():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugins.hparams import metadata

    fastrl.train(agent(learning_rate="lin_0.01"), **RUN, eval_env="Long-v0", tensorboard=True)
    found = events.EventAccumulator("run/tensorboard").Reload()
    content = found.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    texts = [values[name].string_value for name in ("algo", "learning_rate", "net_arch")]
    assert texts == ["ppo", "lin_0.01", "[4]"] and values["gamma"].number_value == 0.99
    assert [(e.step, e.value) for e in found.Scalars("eval/final_mean_reward")] == [(16, 7)]


def test_only_a_trusted_name_imports_a_module(capsys, monkeypatch):
    Path("my_envs.py").write_text(
        "import gymnasium as g; g.register('My-v0', g.spec('Long-v0').entry_point)"
    )

    def forget():
        del sys.modules["my_envs"], gymnasium.registry["My-v0"]

    assert train(f"{FLAGS} --eval-env my_envs:My-v0") == 0
    forget()
    with pytest.raises(fastrl.FastRLError, match="my_envs:My-v0 is not registered"):
        fastrl.train(fastrl.load("run", total_timesteps=16), resume="run")
    assert train("--resume run --total-timesteps 16") == 0 and scores() == [3] * 3
    forget()
    Path("my_envs.py").rename("run/my_envs.py")
    monkeypatch.chdir("run")
    for command in ("train --resume .", "train --config config.toml --run-dir ../new"):
        assert "pass --eval-env my_envs:My-v0" in refusal(command, capsys)
    assert "my_envs" not in sys.modules
