"""A copy's episodes depend on its seed and its actions, and on nothing else."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fastrl
from fastrl._compiled import core
from fastrl._envs.native_tasks import KINDS, TWINS

CSRC = Path(__file__).parents[2] / "csrc"
TASKS = sorted(header.stem for header in (CSRC / "envs/tasks").glob("*.h"))
BUILT_IN = [env_id for env_id in KINDS if env_id in TWINS]


def actions_for(env_id, steps, count):
    space = fastrl.envs.make(env_id, count).action_space
    space.seed(0)
    return np.array([space.sample() for _ in range(steps)])


def play(env_id, actions, first_seed=0, threads=1):
    envs = fastrl.envs.make(env_id, actions.shape[1], "native", threads=threads)
    envs.reset(seed=first_seed)
    return np.array([np.column_stack(envs.step(batch)[:4]) for batch in actions])


@pytest.mark.parametrize("env_id", KINDS)
def test_instruction_set_threads_and_neighbours_change_nothing(env_id, isa):
    actions = actions_for(env_id, 130, 70)
    found = play(env_id, actions, threads=3)
    core.select_isa(core.available_isas()[0])
    for first, last in ((0, 3), (37, 38), (59, 70)):
        assert np.array_equal(found[:, first:last], play(env_id, actions[:, first:last], first))


@pytest.fixture(scope="module")
def one_per_thread(tmp_path_factory):
    """Every step and reset as a CUDA kernel, and the same instantiation for the host."""
    if shutil.which("nvcc") is None:
        pytest.skip("nvcc is not installed")
    folder = tmp_path_factory.mktemp("cuda")
    includes = "".join(f'#include "envs/tasks/{task}.h"\n' for task in TASKS)
    visits = " ".join(f"visit({task})" for task in TASKS)
    (folder / "all_tasks.h").write_text(f"{includes}#define FASTRL_EACH_TASK(visit) {visits}\n")
    command = ["nvcc", "-std=c++17", "-arch=sm_80", "-O2", "-fmad=false", "-shared"]
    command += ["-Werror=all-warnings", "-Xcompiler=-fPIC,-ffp-contract=off,-fno-builtin"]
    command += [f"-I{CSRC}", f"-I{folder}", str(Path(__file__).with_name("one_per_thread.cu"))]
    subprocess.run([*command, "-o", str(folder / "envs.so")], check=True)
    return ctypes.CDLL(str(folder / "envs.so"))


@pytest.mark.parametrize("env_id", BUILT_IN)
def test_steps_compile_for_cuda_and_give_the_same_bits_one_at_a_time(env_id, one_per_thread):
    count, actions = 6, actions_for(env_id, 120, 6)
    envs = fastrl.envs.make(env_id, count, "native", autoreset_mode="Disabled")
    observations, _ = envs.reset(seed=0)
    parameters = np.array(list(envs._envs.task.values.values()))
    rewards, terminated = np.zeros(count), np.zeros(count, bool)
    for batch in actions:
        records = envs._envs.records.copy()
        tables = (parameters, records, batch.astype(np.float32), observations, rewards, terminated)
        one_per_thread.step_on_host(env_id.encode(), count, *(table.ctypes for table in tables))
        expected = envs.step(batch)
        assert all(map(np.array_equal, (observations, rewards, terminated), expected))
        envs.reset(options={"reset_mask": expected[2] | expected[3]})
