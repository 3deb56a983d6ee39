"""What is read from a launcher's variables, and what follows from it. No MPI is started."""

import os
import subprocess
import sys

import pytest
import torch

import fastrl
from fastrl._config.ppo import PPOSettings
from fastrl._config.presets import find_preset
from fastrl._distributed import world
from fastrl._distributed.launch import Launch, find_launch
from fastrl._models import device_choice

from support.commands import refusal
from support.networks import backend_for

HYDRA = "PMI_SIZE=8 PMI_RANK=7 MPI_LOCALNRANKS=4 MPI_LOCALRANKID=3"
SLURM = "SLURM_STEP_NUM_TASKS=11 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3"


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(world, "_ranks", None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


@pytest.mark.parametrize(
    ("text", "launch"),
    [
        ("", None),
        (HYDRA, Launch("PMI_SIZE", 8, 7, 4, 3)),
        (f"{HYDRA} {SLURM}", Launch("PMI_SIZE", 8, 7, 4, 3)),
        (f"{HYDRA} FASTRL_MPI=0", None),
        (f"{SLURM} SLURM_NODEID=1", Launch("SLURM_STEP_NUM_TASKS", 11, 9, 4, 1)),
        (f"{SLURM} SLURM_NODEID=2 PMI_SIZE=11 PMI_RANK=9", Launch("PMI_SIZE", 11, 9)),
        (f"{SLURM} SLURM_NODEID=2", Launch("SLURM_STEP_NUM_TASKS", 11, 9, 3, 1)),
        (f"{SLURM} SLURM_PTY_PORT=1", None),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", None),  # The batch script itself.
        ("PMIX_RANK=2", Launch("PMIX_RANK", rank=2)),
        ("SLURM_PTY_PORT=1 PMIX_RANK=0", None),
        ("SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4 SLURM_STEP_NUM_TASKS=4", None),
        ("SLURM_PTY_PORT=1 PMIX_RANK=0 FASTRL_MPI=1", Launch("PMIX_RANK")),
        # These jobs were started from an interactive shell.
        ("SLURM_PTY_PORT=1 PMIX_RANK=2", Launch("PMIX_RANK", rank=2)),
        ("SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=4", Launch("PMI_SIZE", 4, 0, 4)),
        ("SLURM_PTY_PORT=1 PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=2", Launch("OMPI_COMM_WORLD_SIZE", 2)),
    ],
)
def test_launchers_are_recognised(variables, text, launch):
    variables(text)
    assert find_launch() == launch


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_a_slurm_task_without_a_terminal_is_a_rank(variables):
    leader, terminal = os.openpty()
    for stdin, launch in ((terminal, None), (subprocess.PIPE, Launch("PMIX_RANK"))):
        with subprocess.Popen(["cat"], stdin=stdin) as task:
            variables(f"SLURM_PTY_PORT=1 PMIX_RANK=0 SLURM_TASK_PID={task.pid}")
            found = find_launch()
            task.kill()
        assert found == launch
    os.close(leader)
    os.close(terminal)


@pytest.mark.parametrize(
    ("text", "warnings"),
    [("WORLD_SIZE=4 RANK=1", 1), ("WORLD_SIZE=1", 0), ("WORLD_SIZE=4 FASTRL_MPI=0", 0)],
)
def test_torchrun_gets_a_warning(variables, caplog, text, warnings):
    variables(text)
    world._warn_of_torchrun.cache_clear()
    fastrl.PPO("CartPole-v1")
    assert ["mpirun -n 4" in message for message in caplog.messages] == [True] * warnings


@pytest.mark.parametrize(
    ("own", "launchers", "more", "threads"),
    [
        (16, 16, "", 4),
        (8, 16, "", 4),  # Bound to a socket.
        (1, 16, "", 1),  # Bound to a core.
        (2, 2, "", 1),
        (16, 16, "OMP_NUM_THREADS=2", 2),
        (16, 64, "SLURM_CPUS_PER_TASK=3", 3),
    ],
)
def test_threads_are_divided(variables, monkeypatch, own, launchers, more, threads):
    variables(f"{HYDRA} {more}")
    torch.set_num_threads(1)
    monkeypatch.setattr(
        device_choice, "usable_cpus", lambda process=0: launchers if process else own
    )
    assert backend_for(PPOSettings()).threads == threads


@pytest.mark.parametrize(
    ("gpus", "device", "chosen"), [(4, "cuda", 3), (2, "cuda", 1), (1, "cuda", 0), (4, "cuda:2", 2)]
)
def test_a_rank_takes_a_gpu_by_its_local_rank(variables, monkeypatch, gpus, device, chosen):
    variables(HYDRA)
    monkeypatch.setattr(device_choice, "why_no_gpu", lambda index=0: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    backend = backend_for(PPOSettings(device=device, net_backend="torch"))
    assert backend.device == torch.device("cuda", chosen)


@pytest.mark.parametrize(("ranks", "envs", "batch"), [(1, 32, 256), (3, 11, 88), (64, 1, 8)])
def test_a_preset_is_divided_among_the_ranks(ranks, envs, batch):
    settings = find_preset("ppo", "CartPole-v1", {}, ranks).settings
    assert (settings["n_envs"], settings["batch_size"]) == (envs, batch)


@pytest.mark.usefixtures("scratch_folder")
def test_workers_that_cannot_be_launched(variables, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "[mpich]" in refusal("train --env CartPole-v1 --workers 2", capsys)
    assert "workers must be" in refusal("train --env CartPole-v1 --workers 0", capsys)
    with pytest.raises(fastrl.FastRLError, match="mpirun"):
        fastrl.train(fastrl.PPO("CartPole-v1", total_timesteps=1), workers=2)
    variables("FASTRL_MPI=0")
    assert "rules out MPI" in refusal("train --env CartPole-v1 --workers 2", capsys)
    variables("FASTRL_MPI=no")
    assert "must be 0 or 1" in refusal("train --env CartPole-v1", capsys)
    assert not os.listdir()
