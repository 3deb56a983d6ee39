"""examples/envs/point_mass.h, in a build that has it. The sanitizer build does."""

import json

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import fastrl
from fastrl._cli.main import main
from fastrl._envs.native.gym_api import NativeEnv
from fastrl._envs.native.registry import NATIVE_ENVS

pytestmark = pytest.mark.skipif(
    "PointMass-v0" not in NATIVE_ENVS, reason="built without FASTRL_ENV_DIR=examples/envs"
)


def test_it_follows_its_equations_with_numpys_random_numbers():
    envs = fastrl.envs.make("PointMass-v0", 3, gust=0.7)
    envs.reset(seed=5)
    generators = [np.random.default_rng(5 + i) for i in range(3)]
    position = np.array([rng.uniform(-1, 1, 2) for rng in generators])
    speed, actions = np.zeros((3, 2)), np.array([[0.25, -0.125]] * 3)
    for _ in range(50):
        gusts = np.array([[0.7 * rng.uniform(-1, 1), 0] for rng in generators])
        speed = 0.8 * speed + 0.1 * (actions + gusts)
        position += 0.1 * speed
        observations, rewards, _, truncated, _ = envs.step(actions)
        np.testing.assert_allclose(observations, np.hstack([position, speed]), atol=1e-6)
        np.testing.assert_allclose(rewards, -np.linalg.norm(position, axis=1))
    assert truncated.all()


@pytest.mark.filterwarnings("ignore:.*render modes")
def test_one_instance_is_a_gymnasium_env():
    check_env(NativeEnv("PointMass-v0"))


def test_it_trains_and_is_evaluated_by_its_id(tmp_path):
    flags = "--env PointMass-v0 --env-kwargs gust=0.1 --total-timesteps 2048 --n-epochs 1"
    assert main(["train", *flags.split(), "--eval-episodes=2", f"--run-dir={tmp_path}"]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["env_backend"] == summary["eval_env_backend"] == "native"
    assert fastrl.evaluate(fastrl.load(tmp_path), episodes=2).mean == summary["eval_return_mean"]
