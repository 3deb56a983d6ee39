"""The cache on disk must never give the code of something that has since changed."""

import subprocess
import sys

import pytest

import fastrl
from fastrl._envs.compiled.fingerprint import Fingerprint
from fastrl._envs.compiled.task import CompiledTask

SOURCE = """
import types
import numpy as np
from gymnasium.spaces import Box, Discrete
from fastrl.envs import CompiledEnv

GAIN, TABLE, OPTIONS = 2.0, np.array([1, 2], np.int16), {"offset": [3]}
class Limits:
    MOST = 99

helpers = types.ModuleType("helpers")
exec("SHIFT = 4\\ndef shifted(x, by=5): return x + SHIFT + by", vars(helpers))

def make_scaler(factor):
    return lambda x: factor * x

scaled = make_scaler(6)

class Base(CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)
    BONUS = 7
    x: float

    def reset_state(self, rng):
        self.x = 0.1 * 8

class Env(Base):
    cost: float = 9.0

    def reset_state(self, rng):
        Base.reset_state(self, rng)

    def step_state(self, action, rng):
        return helpers.shifted(GAIN) + TABLE[0] + OPTIONS["offset"][0] + self.BONUS, False

    def observe(self):
        return min(scaled(self.x), Limits.MOST)
"""
CHANGES = [
    ("= 2.0", "= 2"),
    ("[1, 2]", "[0, 2]"),
    ("np.int16", "np.uint16"),
    ("[3]", "[-3]"),
    ("SHIFT = 4", "SHIFT = -4"),
    ("by=5", "by=-5"),
    ("x + SHIFT", "x - SHIFT"),
    ("make_scaler(6)", "make_scaler(-6)"),
    ("BONUS = 7", "BONUS = -7"),
    ("0.1 * 8", "0.1 * -8"),
    ("MOST = 99", "MOST = 9"),
    ("x: float", "x: np.float32"),
]


def class_in(source):
    scope = {"__name__": "a_notebook"}
    exec(source, scope)
    return scope["Env"]


def key_of(source):
    task = CompiledTask(class_in(source), {}, None)
    methods = ("reset_state", "step_state", "observe")
    return Fingerprint(task.trial, methods, task.layout.slots).digest, task.layout.slots


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_each_change_gives_another_key(old, new):
    assert SOURCE.count(old) == 1
    assert key_of(SOURCE.replace(old, new)) != key_of(SOURCE)


def test_comments_and_keyword_arguments_need_no_compiling():
    assert key_of("# A comment\n" + SOURCE.replace("9.0", "1.0")) == key_of(SOURCE)


def reward_of(source):
    envs = fastrl.envs.make(class_in(source), backend="numba")
    envs.reset(seed=0)
    return envs.step([0])[1].item()


@pytest.mark.slow
def test_the_cache_is_used_and_checked(tmp_path, monkeypatch, caplog, scratch_folder):
    from fastrl._envs.compiled.jit import program

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert reward_of(SOURCE) == 22
    (file,) = tmp_path.glob("fastrl/*")
    script = (
        "import sys, fastrl\n"
        "env_class = fastrl.envs.CompiledEnv\n"
        "assert 'numba' not in sys.modules\n"
        f"{SOURCE}\n"
        "envs = fastrl.envs.make(Env)\n"
        "envs.reset()\n"
        "assert envs.step([0])[1] == 22 and 'numba.np.linalg' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(tmp_path.glob("fastrl/*")) == [file]

    assert reward_of(SOURCE.replace("SHIFT = 4", "SHIFT = 5")) == 23
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    monkeypatch.setattr(program, "_LOADED", {})
    assert reward_of(SOURCE) == 22
    (message,) = caplog.messages
    assert "is damaged" in message
