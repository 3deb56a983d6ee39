"""A `.zip` or a `VecNormalize` file runs nothing, and a bad one gets a clear refusal."""

import base64
import contextlib
import io
import json
import os
import pickle
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from sb3_contrib import ARS
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import fastrl
from fastrl import FastRLError
from fastrl._training.checkpoint.sb3.pickles import to_array, unpickle

from support.sb3_models import Noise, small_model

pytestmark = pytest.mark.usefixtures("one_thread", "scratch_folder")


@pytest.fixture(scope="module")
def members():
    small_model(PPO, "MlpPolicy", Noise()).save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression, compresslevel=1) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return file.getvalue()


def load(content, **arguments):
    with open("model.zip", "wb") as file:
        file.write(content)
    return fastrl.load("model.zip", **arguments)


def pickled(value):
    content = value if isinstance(value, bytes) else cloudpickle.dumps(value)
    return {":type:": "<class 'object'>", ":serialized:": base64.b64encode(content).decode()}


def with_data(members, **values):
    return zipped(members | {"data": json.dumps(json.loads(members["data"]) | values)})


def with_weights(members, changes):
    weights = torch.load(io.BytesIO(members["policy.pth"])) | changes
    torch.save({name: t for name, t in weights.items() if t is not None}, file := io.BytesIO())
    return zipped(members | {"policy.pth": file.getvalue()})


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_in_the_files_runs(members):
    trap = pickled(MakesAFolder())
    assert load(with_data(members, learning_rate=trap, _last_obs=trap)).num_timesteps == 0
    for name in (
        "policy_class",
        "policy_kwargs",
        "observation_space",
        "rollout_buffer_class",
        "gamma",
    ):
        with contextlib.suppress(FastRLError):
            load(with_data(members, **{name: trap}))
    with pytest.raises(FastRLError, match="something other than tensors"):
        load(with_weights(members, {"log_std": MakesAFolder()}))
    with open("vec.pkl", "wb") as file:
        pickle.dump(MakesAFolder(), file)
    with pytest.raises(FastRLError, match="holds mkdir, and not what VecNormalize"):
        load(zipped(members), vec_normalize="vec.pkl")
    assert not os.path.exists("ran")


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def doubling(times):
    """A short pickle of a tuple that would take for ever to walk through."""
    value = ()
    for _ in range(times):
        value = (value, value)
    return pickle.dumps(value)


ZEROS = bytes(20 << 20)
DEFLATE, HEAD = zipfile.ZIP_DEFLATED, "action_net.weight"
BAD_ARCHIVES = {
    "is truncated": lambda m: zipped(m)[:-100],
    "truncated.*not a zip file": lambda m: zipped(m)[:100],
    "Bad CRC-32": lambda m: flipped(zipped(m), 200),
    "has no member data": lambda m: zipped({"notes.txt": "hello"}),
    "has no member policy.pth": lambda m: zipped(m | {"policy.pth": None}),
    "member data .* is damaged": lambda m: zipped(m | {"data": "[" * 100_000}),
    "no JSON object": lambda m: zipped(m | {"data": "[]"}),
    "its data is incomplete": lambda m: zipped(m | {"data": "{}"}),
    "policy.pth .* is damaged": lambda m: zipped(m | {"policy.pth": m["policy.pth"][:-50]}),
    "data .* is too large": lambda m: zipped(m | {"data": ZEROS}, DEFLATE),
    "pth .* is too large": lambda m: zipped(m | {"policy.pth": zipped({"a": ZEROS}, DEFLATE)}),
    "another method than deflate": lambda m: zipped(m, zipfile.ZIP_BZIP2),
    "no table of weights": lambda m: with_weights(m, {HEAD: torch.ones(1).expand(10**6, 10**6)}),
    f"lacks the matrix of weights {HEAD}": lambda m: with_weights(m, {HEAD: None}),
    r"shape \[2, 9\] in the model": lambda m: with_weights(m, {HEAD: torch.ones(2, 9)}),
    "no place for its weights extra": lambda m: with_weights(m, {"extra": torch.ones(1)}),
    "give that layer 6 inputs": lambda m: with_data(m, observation_space=pickled(Box(0, 1, (6,)))),
    "more than .* classes": lambda m: with_data(m, action_space=pickled(Discrete(10**12))),
    "action_space cannot be read": lambda m: with_data(m, action_space=pickled(b"\x80\x04c")),
    "gamma cannot be read.*too many": lambda m: with_data(m, gamma=pickled(doubling(60))),
    "n_steps cannot be read": lambda m: with_data(m, n_steps=pickled(b"Nr\xff\xff\xff\x7f.")),
    "gamma must be": lambda m: with_data(m, gamma="high"),
}


@pytest.mark.parametrize("message", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_with_its_name_and_the_cause(message, members):
    with pytest.raises(FastRLError, match=message) as refusal:
        load(BAD_ARCHIVES[message](members))
    assert "model.zip" in str(refusal.value)


def test_an_archive_that_was_compressed_again_opens(members):
    assert isinstance(load(zipped(members, DEFLATE)), fastrl.PPO)


def test_another_algorithm_and_another_environment_are_named(members):
    ARS("LinearPolicy", Noise()).save("ars.zip")
    with pytest.raises(FastRLError, match=r"algorithm that fastrl lacks.*ARSLinearPolicy"):
        fastrl.load("ars.zip")
    with pytest.raises(FastRLError, match="CartPole-v1 has the observation space"):
        load(zipped(members), env="CartPole-v1")
    with pytest.raises(FastRLError, match="has the observation space"):
        load(zipped(members), env=Noise(Box(0, 1, (1,))))  # Five of these are no stack.


def test_a_bad_vec_normalize_is_refused(members):
    wrapper = VecNormalize(DummyVecEnv([lambda: Noise(Box(0, 1, (3,)))]))
    other_shape = pickle.dumps(wrapper)
    wrapper.obs_rms.var[0] = np.nan
    for content, message in [
        (other_shape, r"statistics of shape \(3,\)"),
        (other_shape[:-20], "is damaged, or is no pickle"),
        (pickle.dumps(wrapper), "hold NaN"),
    ]:
        with open("vec.pkl", "wb") as file:
            file.write(content)
        with pytest.raises(FastRLError, match=message):
            load(zipped(members), vec_normalize="vec.pkl")
    for given, message in [("missing.pkl", "does not exist"), (wrapper, "must be the path")]:
        with pytest.raises(FastRLError, match=message):
            load(zipped(members), vec_normalize=given)
    load(zipped(members)).save("checkpoint")
    with pytest.raises(FastRLError, match="holds its own normalisers"):
        fastrl.load("checkpoint", vec_normalize="vec.pkl")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_come_back_however_numpy_has_laid_them_out(protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    for array in (cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2].astype(">i2"), cube[1, 1, 1]):
        assert np.array_equal(to_array(unpickle(pickle.dumps(array, protocol))), array)
