import shutil
from pathlib import Path

import pytest

import fastrl
from fastrl._training.runs.run_dir import read_run_config, snapshot_steps

from support.commands import (
    QUICK,
    assert_same_run,
    fastrl_command,
    read_json,
    read_rows,
    refusal,
    train,
)
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder")
DATA = Path(__file__).parents[1] / "data"
CHOICES = ("a2c", "ppg", "trpo", "npg", "ppo --variant kl_penalty", "ppo --variant ewma")


@pytest.mark.parametrize("algo", CHOICES)
def test_each_algorithm_trains_from_its_preset_and_its_config_repeats_the_run(algo, capsys):
    flags = "--n-envs 4 --n-steps 64 --total-timesteps 512 --eval-episodes 1"
    assert train(f"--algo {algo} --env Pendulum-v1 {flags} --run-dir run") == 0
    assert read_json("run/summary.json")["algo"] == algo.split()[0]
    assert train("--config run/config.toml --run-dir again") == 0
    assert_same_run("run", "again")
    assert fastrl_command("eval run --episodes 1") == 0 and not capsys.readouterr().err


def test_a_budget_in_episodes_is_shown_kept_and_resumed(capsys):
    flags = "--algo npg --env CartPole-v1 --env-backend gymnasium --no-preset"
    flags += " --batch-episodes 2 --eval-episodes 0"
    assert train(f"{flags} --total-episodes 10 --run-dir whole") == 0
    output = capsys.readouterr().out
    assert "for 10 episodes" in output and "10/10 episodes" in output
    assert read_json("whole/summary.json")["ended_by"] == "total_episodes"
    assert snapshot_steps(Path("whole")) == [row["timesteps"] for row in read_rows("whole")]
    assert train(f"{flags} --total-episodes 4 --run-dir parts") == 0
    assert train("--resume parts --total-episodes 10") == 0
    assert_same_run("parts", "whole")
    assert not capsys.readouterr().err


def test_another_algorithms_flag_is_refused_by_name(capsys):
    line = refusal("train --algo trpo --env CartPole-v1 --clip-range 0.1", capsys)
    assert "trpo has no setting clip_range" in line


@pytest.mark.parametrize(
    ("flag", "cause"), [("--variant ewma", "variant is clip"), ("--cg-damping 1", "ppo has no")]
)
def test_an_earlier_releases_run_cannot_be_resumed_with_a_newer_setting(flag, cause, capsys):
    shutil.copytree(DATA / "run_v1_native", "run")
    assert cause in refusal(f"train --resume run {flag}", capsys)


@pytest.mark.parametrize(("first", "second"), [("ppo", "trpo"), ("a2c", "ppg"), ("ppg", "npg")])
def test_one_algorithm_starts_from_anothers_weights(first, second):
    assert train(f"--algo {first} --env Pendulum-v1 --net-arch 5 {QUICK} --run-dir first") == 0
    still = "--learning-rate 0" if second == "ppg" else "--target-kl 1e-30"
    assert train(f"--algo {second} --init-from first {still} {QUICK} --run-dir second") == 0
    actors = (
        {
            n: w
            for n, w in fastrl.load(run).state_dict().items()
            if n.endswith("0.weight") and n.startswith("actor")
        }
        for run in ("first", "second")
    )
    assert same_tensors(*actors) and read_json("second/summary.json")["algo"] == second


@pytest.mark.parametrize(
    ("algo", "entry", "n_steps"),
    [("a2c", "use_rms_prop: true", 5), ("trpo", "cg_max_steps: 3", 2048)],
)
def test_the_zoos_files_get_their_algorithms_defaults(algo, entry, n_steps):
    Path("zoo.yml").write_text(
        f"CartPole-v1:\n  n_timesteps: !!float 10\n  policy: MlpPolicy\n  {entry}\n"
    )
    assert train(f"--algo {algo} --config zoo.yml --eval-episodes 0 --run-dir run") == 0
    assert read_run_config(Path("run"))["n_steps"] == n_steps
