"""Writing checkpoints: their bytes, their checksums, the memory it takes, and killed writes."""

import json
import os
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import fastrl
from fastrl import PPO, SAC, FastRLError
from fastrl._buffers import replay_io
from fastrl._distributed.base import Communicator
from fastrl._training.checkpoint.format import DamagedCheckpointError, Snapshot, read_checkpoint
from fastrl._training.checkpoint.replay import StoredReplay
from fastrl._utils import files

from support.internals import replay_sampler_of
from support.toy_envs import same_tensors


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def spans_of(content):
    """Where each tensor's bytes are in a safetensors file."""
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    del header["__metadata__"]
    return {n: slice(*(start + at for at in entry["data_offsets"])) for n, entry in header.items()}


@pytest.fixture
def saved(tmp_path):
    agent = SAC("Pendulum-v1", preset=False, net_arch=[4], buffer_size=50, learning_starts=100)
    agent.learn(80).save(tmp_path / "agent")
    return tmp_path / "agent"


def test_the_safetensors_package_reads_every_dtype_and_shape():
    dtypes = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in dtypes}
    tensors |= {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "transposed é": torch.arange(6.0).view(2, 3).T,
        "one of a column": torch.arange(6.0).view(2, 3)[:1, 1],
    }
    content = Snapshot({}, tensors).to_bytes()
    found = safetensors.torch.load(content)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (found[name].dtype, found[name].tolist()) == (tensor.dtype, tensor.tolist())
        assert spans_of(content)[name].start % tensor.dtype.itemsize == 0


def test_a_flipped_bit_in_any_tensor_is_found_and_named(saved):
    content, checksums = saved.read_bytes(), json.loads(metadata_of(saved)["fastrl_tensors_crc32"])
    assert "replay.rank0.observations" in checksums
    for name, span in spans_of(content).items():
        assert int(checksums[name], 16) == zlib.crc32(content[span])
        damaged = bytearray(content)
        damaged[span.stop - 1] ^= 1
        saved.write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match=f"the tensor {name} does not match"):
            fastrl.load(saved)


def test_a_changed_record_and_a_dropped_buffer_are_warned_of(saved, tmp_path, caplog):
    tensors, metadata = safetensors.torch.load_file(saved), metadata_of(saved)
    metadata["fastrl"] = metadata["fastrl"].replace('"gamma": 0.99', '"gamma": 0.19')
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith("replay.")}
    safetensors.torch.save_file(kept, tmp_path / "edited", metadata)
    caplog.clear()
    assert fastrl.load(tmp_path / "edited").num_timesteps == 80
    record, dropped = caplog.messages
    assert "metadata" in record and "such as replay.rank0.actions" in dropped


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "newer", {"fastrl_format": "2"})
    with pytest.raises(FastRLError, match="newer release") as caught:
        read_checkpoint(tmp_path / "newer")
    assert not isinstance(caught.value, DamagedCheckpointError)


@pytest.mark.parametrize("chunk_bytes", [1, 150, 1 << 21])
def test_a_buffer_is_stored_oldest_first_whatever_the_chunks(chunk_bytes, monkeypatch):
    monkeypatch.setattr(replay_io, "_BYTES_PER_CHUNK", chunk_bytes)
    rng, envs, share = np.random.default_rng(0), 4, 7
    buffer = fastrl.ReplayBuffer(envs * share, envs, {"observations": ((2,), torch.float32)})
    added, observations = [[] for _ in range(envs)], rng.random((envs, 2), np.float32)
    for _ in range(19):
        following, rewards = rng.random((envs, 2), np.float32), rng.random(envs, np.float32)
        terminated, truncated = rng.random((2, envs)) < 0.2
        valid = rng.random(envs) < [1, 0, 0.25, 0.8]
        step = (observations, following, rewards, terminated, truncated)
        names = ("observations", "next_observations", "rewards", "terminated", "truncated")
        buffer.add(**dict(zip(names, step, strict=True)), valid=valid)
        for env in np.flatnonzero(valid):
            added[env].append([part[env].tolist() for part in step])
        observations = np.where((terminated | truncated)[:, None], -following, following)
    stored = {name: tensor.tolist() for name, tensor in buffer.state_dict().items()}
    finals = iter(stored["final_observations"])
    stored["next_observations"] = [
        next(finals) if is_break else stored["observations"][index + 1]
        for index, is_break in enumerate(stored["breaks"])
    ]
    found = [list(row) for row in zip(*(stored[name] for name in names), strict=True)]
    assert found == [row for rows in added for row in rows[-share:]] and not list(finals)
    assert stored["lengths"] == [len(rows[-share:]) for rows in added]


class LargestTensor(torch.overrides.TorchFunctionMode):
    """Records the size of the largest tensor that any torch function returns."""

    nbytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def test_a_save_never_copies_the_replay_buffer_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_io, "_BYTES_PER_CHUNK", 1 << 16)
    sizes = {"n_envs": 64, "buffer_size": 32_000, "learning_starts": 10**6, "net_arch": [4]}
    agent = SAC("Pendulum-v1", preset=False, **sizes).learn(38_400)
    with LargestTensor() as largest:
        agent.save(tmp_path / "agent")
    assert 0 < largest.nbytes < 1 << 16 and (tmp_path / "agent").stat().st_size > 700_000


def test_ranks_buffers_that_memory_cannot_gather_are_left_out_aloud(monkeypatch, caplog):
    agent = SAC("Pendulum-v1", preset=False, net_arch=[4], buffer_size=50).learn(16)
    comm = Communicator()
    comm.size = 2
    replay = StoredReplay(comm, is_used=True, is_saved=True)
    replay.sampler = replay_sampler_of(agent)
    replay.before_change()
    monkeypatch.setattr("fastrl._utils.resources._ALWAYS_FITS", 0)
    monkeypatch.setattr("fastrl._utils.resources.usable_memory", lambda: 100)
    replay.gather()
    assert replay.snapshot()() == {} and "so it is left out" in caplog.text


def test_loading_computes_no_orthogonal_weights(tmp_path, monkeypatch):
    settings = {"net_arch": [8], "rnn": "gru", "rnn_size": 4}
    agent = PPO("CartPole-v1", **settings)
    agent.save(tmp_path / "agent")
    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "qr", None)
        assert same_tensors(fastrl.load(tmp_path / "agent").state_dict(), agent.state_dict())
    assert same_tensors(PPO("CartPole-v1", **settings).state_dict(), agent.state_dict())


_KILLED_WRITE = """
import os, pathlib, sys
from fastrl._utils.files import replacing
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("kind", ["named", "unnamed"])
@pytest.mark.slow
def test_a_killed_write_leaves_nothing_that_lasts(kind, tmp_path):
    path = tmp_path / "file"
    if kind == "unnamed":
        try:
            os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
        except (AttributeError, OSError):
            pytest.skip("this file system has no unnamed files")
    path.write_bytes(b"old")
    killed = subprocess.run([sys.executable, "-c", _KILLED_WRITE, path, kind], check=False)
    assert killed.returncode == -signal.SIGKILL and path.read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == (2 if kind == "named" else 1)
    files.write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"new"


def test_a_write_in_progress_is_not_taken_for_a_leftover(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with files.replacing(tmp_path / "file") as file:
        file.write(bytes(100_000))
        files.write_atomically(tmp_path / "file", b"other")
    assert (tmp_path / "file").read_bytes() == bytes(100_000)
