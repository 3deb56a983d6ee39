"""Small agents on a device, and the same agents on the host."""

from itertools import islice

import pytest
import torch

import fastrl

from support.commands import untimed
from support.cuda_emulator import on_the_host
from support.on_policy import Listener

SMALL = {"preset": False, "n_steps": 16, "n_epochs": 2, "net_arch": [8], "learning_rate": 3e-3}


def make(gpu, env, **settings):
    return fastrl.PPO(env, **SMALL | {"batch_size": None, "device": str(gpu.device)} | settings)


def outcome(agent, updates=3):
    listener = Listener()
    reports = [untimed(report) for report in islice(agent.iterate(1e9, listener), updates)]
    return reports, agent.state_dict(), listener.episodes


def assert_same_outcome(found, wanted):
    for report, other in zip(found[0], wanted[0], strict=True):
        assert {n: v for n, v in report.items() if v is not None} == pytest.approx(
            {n: v for n, v in other.items() if v is not None}, rel=2e-3, abs=1e-4
        )
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-3, atol=1e-4)
    for episode, other in zip(found[2], wanted[2], strict=True):
        assert vars(episode) == vars(other) | {
            "total_reward": pytest.approx(other.total_reward, 1e-3)
        }


def on_host(env, **settings):
    with on_the_host():
        return outcome(fastrl.PPO(env, **SMALL | {"batch_size": None, "device": "cpu"} | settings))
