"""The GPU's collector reports whole games too."""

import pytest

import fastrl
from fastrl._collect.cuda import GpuCollector

from support.games import LENGTH, SCORE, game
from support.internals import collector_of, counters_of


@pytest.mark.parametrize("trainer_gpu", ["references"], indirect=True)
def test_a_rollout_with_more_lives_than_are_usually_listed(trainer_gpu):
    agent = fastrl.A2C(game, preset=False, n_envs=10, n_steps=48, net_arch=[4]).learn(480)
    assert isinstance(collector_of(agent), GpuCollector) and counters_of(agent).episodes == 120
    assert list(counters_of(agent).recent) == [(SCORE, LENGTH)] * 40
