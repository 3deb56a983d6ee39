import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import fastrl
from fastrl._training.runs.run_dir import read_run_config

from support.commands import assert_same_run, fastrl_command, read_json, read_rows, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
SMALL = "--no-preset --net-arch 8 --buffer-size 70 --report-steps 40 --learning-starts 20"
SMALL += " --eval-episodes 0 --n-envs 2 --max-episode-steps 7"
BRIEFLY = "--total-timesteps 80 --run-dir run"
ENVS = {"ddpg": "Pendulum-v1", "td3": "Pendulum-v1", "sac": "Pendulum-v1", "acer": "CartPole-v1"}


def has_replay(path):
    return any(name.startswith("replay.") for name in load_file(path))


@pytest.mark.parametrize("algo", ENVS)
def test_a_run_resumes_exactly_though_its_buffer_was_written_after_the_checkpoint(
    algo, monkeypatch
):
    flags = f"--algo {algo} --env {ENVS[algo]} {SMALL} --total-timesteps 280"
    assert train(f"{flags} --run-dir whole") == 0
    store = fastrl._algos.common.replay_sampler.ReplaySampler.store

    def interrupted(sampler):
        store(sampler)
        if sampler.steps_added == 100:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(fastrl._algos.common.replay_sampler.ReplaySampler, "store", interrupted)
        assert train(f"{flags} --run-dir parts") == 130
    assert read_json("parts/summary.json")["timesteps"] == 160
    assert train("--resume parts") == 0
    assert_same_run("parts", "whole")
    kept = [path.stem for path in Path("whole/checkpoints").iterdir() if has_replay(path)]
    assert kept == ["last"]
    assert train("--config whole/config.toml --run-dir again") == 0
    assert_same_run("again", "whole")


@pytest.mark.parametrize("algo", ENVS)
@pytest.mark.slow
def test_a_run_is_evaluated_and_exported(algo):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert train(f"--algo {algo} --env {ENVS[algo]} {SMALL} --normalize-obs {BRIEFLY}") == 0
    assert (
        fastrl_command("eval run --episodes 2") == fastrl_command("export run -o policy.onnx") == 0
    )
    agent = fastrl.load("run")
    batch = np.random.default_rng(0).standard_normal(
        (9, *agent.observation_space.shape), np.float32
    )
    action, value = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": batch})
    np.testing.assert_allclose(action, agent.predict(batch)[0], atol=1e-5)
    np.testing.assert_allclose(value, agent.value(batch), atol=1e-4)


def test_the_buffer_can_be_left_out_of_a_run(capsys):
    assert train(f"--algo sac --env Pendulum-v1 {SMALL} --no-save-replay {BRIEFLY}") == 0
    assert not has_replay("run/checkpoints/last.safetensors")
    assert train("--resume run --total-timesteps 160 --save-replay") == 0
    assert has_replay("run/checkpoints/last.safetensors") and "refill" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rate", "cause"), [("lin_0_1e6", "cannot add up to"), ("lin_0_1e30", "diverged")]
)
def test_a_diverging_critic_leaves_the_last_good_checkpoint(rate, cause, capsys):
    flags = f"--learning-starts 80 --critic-learning-rate {rate} --total-timesteps 4000"
    assert train(f"--algo td3 --env Pendulum-v1 {SMALL} {flags} --run-dir run") == 1
    assert cause in capsys.readouterr().err
    agent, rows = fastrl.load("run"), read_rows("run")
    assert 80 <= agent.num_timesteps == rows[-1]["timesteps"] < 4000
    assert abs(agent.value(np.zeros(3))) < 1e6


def test_the_zoos_off_policy_keys_are_translated(capsys):
    Path("zoo.yml").write_text(
        "Pendulum-v1:\n  n_timesteps: 8\n  policy: MlpPolicy\n  noise_type: 'ornstein-uhlenbeck'\n"
        "  noise_std: 0.5\n  gradient_steps: -1\n  train_freq: 4\n  learning_rate: !!float 1e-3\n"
        '  policy_kwargs: "dict(net_arch=dict(pi=[4], qf=[5]), n_critics=3)"\n'
    )
    assert "the algorithm is ppo" in refusal("train --config zoo.yml", capsys)
    assert train("--algo td3 --config zoo.yml --eval-episodes 0 --run-dir run") == 0
    config = read_run_config(Path("run"))
    assert [config[name] for name in ("critic_net_arch", "n_critics", "n_steps")] == [[5], 3, 1]
