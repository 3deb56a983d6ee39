import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fastrl
from fastrl import PPO, FastRLError
from fastrl._training.checkpoint.format import read_checkpoint

from support.internals import collect, shared_tensors_of, snapshot_of
from support.on_policy import NORMALIZED
from support.toy_envs import Counter, same_tensors

DATA = Path(__file__).parents[1] / "data"
EVERYTHING = {
    **NORMALIZED,
    "learning_rate": "lin_1e-2",
    "total_timesteps": 256,
    "n_critic_updates": 2,
    "n_steps": 8,
    "batch_size": 16,
}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "agent.safetensors"
    PPO("Counter-v0", env_kwargs={"offset": 1000, "length": 4}, **EVERYTHING).learn(128).save(path)
    return path


def rewrite(path, change):
    snapshot = read_checkpoint(path)
    change(*snapshot)
    path.write_bytes(snapshot.to_bytes())


@pytest.mark.slow
def test_a_new_process_acts_the_same_from_raw_observations(saved):
    observations = [[1000.0], [1001.5], [1003.0]]
    agent = PPO("Counter-v0", env_kwargs={"offset": 1000, "length": 4}, **EVERYTHING).learn(128)
    script = f"import fastrl; print(fastrl.load({str(saved)!r}).value({observations}).tolist())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed) == agent.value(observations).tolist()
    assert len(set(json.loads(printed))) == 3


def test_training_goes_on_exactly_where_episodes_end_with_the_rollout(saved, caplog):
    straight = PPO("Counter-v0", env_kwargs={"offset": 1000, "length": 4}, **EVERYTHING).learn(256)
    resumed = fastrl.load(saved).learn(128)
    assert "episodes restart" in caplog.text
    assert same_tensors(shared_tensors_of(resumed), shared_tensors_of(straight))
    assert resumed.num_timesteps == 256


def test_either_backend_opens_it_without_pickle(saved, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    native, autograd = (fastrl.load(saved, net_backend=name) for name in ("native", "torch"))
    before = native.state_dict()
    assert native.value([1002]) == pytest.approx(autograd.value([1002]), rel=1e-5)
    assert same_tensors(native.state_dict(), before)


def test_loading_imports_nothing_that_the_file_names(saved, tmp_path, monkeypatch):
    (tmp_path / "intruder.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    rewrite(saved, lambda record, _: record.update(env="intruder:Thing-v0"))
    agent = fastrl.load(saved)
    assert agent.action_space.contains(agent.predict([1000])[0])
    with pytest.raises(FastRLError, match="is not registered"):
        agent.learn(64)


def test_another_environment(saved, tmp_path):
    agent = fastrl.load(saved, Counter(2), n_steps=64)
    assert next(agent.iterate(64))["episodes"] == 32 + 32
    agent.save(tmp_path / "unnamed")
    with pytest.raises(FastRLError, match="pass env="):
        fastrl.load(tmp_path / "unnamed").learn(64)
    with pytest.raises(FastRLError, match="CartPole-v1 has the observation space"):
        fastrl.load(saved, "CartPole-v1")


def test_keyword_arguments_that_cannot_be_stored_are_announced(tmp_path, caplog):
    PPO("Counter-v0", env_kwargs={"offset": np.float32(1)}).save(tmp_path / "agent")
    assert "will need env=" in caplog.text
    with pytest.raises(FastRLError, match="pass env="):
        fastrl.load(tmp_path / "agent").learn(64)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FastRLError, match="No space left"):
        PPO(Counter).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def foreign(path, metadata=None):
    safetensors.torch.save_file({"x": torch.zeros(1)}, path, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "does not exist"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[: p.stat().st_size // 2]), "truncated"),
        (lambda p: torch.save({}, p), "not a checkpoint"),
        (foreign, "not a fastrl checkpoint"),
        (lambda p: foreign(p, {"fastrl_format": "99"}), "format version 99"),
        (lambda p: foreign(p, {"fastrl_format": "1", "fastrl": "{"}), "damaged metadata"),
        (lambda p: rewrite(p, lambda r, _: r.pop("counters")), "damaged metadata"),
        (lambda p: rewrite(p, lambda r, _: r.update(algo="iqn")), "no algorithm 'iqn'"),
        (lambda p: rewrite(p, lambda r, _: r["settings"].update(gamma=2)), "gamma must be"),
        (lambda p: rewrite(p, lambda r, _: r["settings"].update(net_arch=[64, 3])), "of shape"),
        (lambda p: rewrite(p, lambda _, t: t.pop("obs_normalizer.mean")), "obs_normalizer.mean"),
    ],
)
def test_files_that_do_not_open_say_why(saved, spoil, message):
    spoil(saved)
    with pytest.raises(FastRLError, match=message):
        fastrl.load(saved)


def test_format_version_1_opens_whole():
    """Later releases must keep this test, and the run that it reads, as they are."""
    path = DATA / "run_v1/checkpoints/last.safetensors"
    agent = fastrl.load(DATA / "run_v1")
    assert same_tensors(shared_tensors_of(agent), safetensors.torch.load_file(path))
    expected = json.loads((DATA / "run_v1_outputs.json").read_text())
    observations = expected["observations"]
    np.testing.assert_allclose(agent.predict(observations)[0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(agent.value(observations), expected["values"], rtol=1e-5)
    assert agent.learn(1024).num_timesteps == 4096 + 1024


def test_format_version_1_opens_whole_with_episodes_in_progress(caplog):
    """Later releases must keep this test, and the run that it reads, as they are."""
    stored = safetensors.torch.load_file(DATA / "run_v1_native/checkpoints/last.safetensors")
    assert {"episodes.state", "episodes.window", "carried.adaptive_rate"} <= stored.keys()
    agent = fastrl.load(DATA / "run_v1_native")
    assert same_tensors(snapshot_of(agent).tensors, stored)
    first_inputs = collect(agent).buffer["observations"][0]
    assert first_inputs.equal(stored["episodes.window"].flatten(1)) and not caplog.messages


@pytest.mark.parametrize("path", sorted(DATA.glob("agents_v*/*.safetensors")), ids=lambda p: p.stem)
def test_each_algorithms_stored_sample_opens_whole_and_trains_on(path, tmp_path, caplog):
    agent, stored = fastrl.load(path), safetensors.torch.load_file(path)
    observation = np.full(agent.observation_space.shape, 0.1)
    found = [np.ravel(agent.predict(observation)[0])[0], agent.value(observation)]
    expected = json.loads(path.with_name("outputs.json").read_text())[path.stem]
    assert found == pytest.approx(expected, rel=1e-4)
    agent.save(tmp_path / "copy")
    assert same_tensors(safetensors.torch.load_file(tmp_path / "copy"), stored)
    before = agent.num_timesteps
    assert agent.learn(80).num_timesteps >= before + 80
    # A sample that collects whole episodes passes its budget, and says so.
    assert all("lower batch_episodes" in message for message in caplog.messages)
