"""The replay buffer and Q-learning's steps on a device."""

import numpy as np
import pytest

from support.cuda_emulator import on_the_host
from support.replay_checks import Journal, check_random_buffer
from support.td_checks import check_quantile_targets, check_squashing, check_weighted_cumsum
from support.toy_envs import same_tensors


@pytest.mark.parametrize(
    "check", [check_random_buffer, check_squashing, check_weighted_cumsum, check_quantile_targets]
)
def test_replay_and_td_steps_match_the_references(gpu, check):
    rng = np.random.default_rng(0)
    for _ in range(6):
        check(rng, gpu.device)


def test_a_gpu_samples_the_same_transitions_as_the_cpu(gpu):
    def sampled(device):
        journal = Journal(np.random.default_rng(3), device)
        for _ in range(50):
            journal.add()
        batch = journal.buffer.sample(300, length=3)
        return {name: table.cpu() for name, table in batch.items()}

    found = sampled(gpu.device)
    with on_the_host():
        assert same_tensors(found, sampled("cpu"))
