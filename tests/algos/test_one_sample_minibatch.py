"""A rollout whose last minibatch has one sample."""

import copy

import pytest
import torch
from torch import nn

from support.on_policy import make

pytestmark = pytest.mark.usefixtures("one_thread")
SHAPE = {"n_envs": 1, "n_steps": 9, "batch_size": 4}


def batches_counted(encoder, member):
    agent = make(member, encoder=encoder, **SHAPE).learn(18)
    assert all(tensor.isfinite().all() for tensor in agent.state_dict().values())
    return int(encoder[-1].num_batches_tracked)


@pytest.mark.parametrize("member", ["ppo", "ewma"])
@pytest.mark.parametrize(
    ("layers", "per_epoch"),
    [
        ([nn.BatchNorm1d(4)], 2),
        ([nn.Unflatten(1, (4, 1, 1)), nn.BatchNorm2d(4)], 2),
        # One sample gives each channel two values, so this layer trains on it as on any other.
        ([nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2)], 3),
    ],
)
def test_batch_normalisation_skips_only_what_has_no_variance(member, layers, per_epoch):
    updates, epochs = 2, 2
    encoder = nn.Sequential(*copy.deepcopy(layers))
    assert batches_counted(encoder, member) == updates * epochs * per_epoch


@pytest.mark.parametrize("member", ["kl_penalty", "ppg", "trpo"])
def test_every_minibatch_loop_takes_one_sample(member):
    agent = make(member, encoder=nn.Sequential(nn.BatchNorm1d(4)), **SHAPE)
    *_, report = agent.iterate(18)
    assert report.get("critic_gradient_steps", report.get("gradient_steps")) == 2 * 3


def test_the_one_sample_is_learnt_from():
    encoder = nn.Sequential(nn.BatchNorm1d(4))
    make("ppo", encoder=encoder, **{**SHAPE, "batch_size": 1}).learn(9)
    assert not encoder[0].weight.equal(torch.ones(4))
    assert encoder[0].running_var.equal(torch.ones(4))
