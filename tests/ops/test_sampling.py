import math

import pytest
import torch

from fastrl import FastRLError
from fastrl._models.distributions import Distribution
from fastrl._utils.extension import core

from support import references
from support.references import assert_close

KEY, STEP = 0x1234_5678_9ABC_DEF0, 2**32 + 5


def sample(policy, log_std=None, threads=2, step=STEP):
    distribution = Distribution(policy.shape[1], log_std is not None)
    outputs = {"policy": policy} if log_std is None else {"policy": policy, "log_std": log_std}
    fields = [torch.zeros(2, len(policy), *s, dtype=t) for s, t in distribution.fields.values()]
    assert distribution.sampler(outputs, *fields, KEY, threads).sample(1, step)
    assert all((field[0] == 0).all() for field in fields)
    return fields[0][1], fields[1][1]


def test_the_reference_gives_philox_known_answer():
    assert references.philox((0, 0, 0, 0), (0, 0)) == (
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    )


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (3, 2), (17, 5), (130, 18)])
def test_classes_invert_the_cumulative_distribution(isa, rows, size):
    logits = 2 * torch.randn(rows, size)
    actions, log_probs = sample(logits)
    assert actions.tolist() == references.drawn_classes(logits, KEY, STEP)
    assert_close(log_probs, references.distribution(logits.double()).log_prob(actions), 1e-6)


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (3, 2), (17, 5), (130, 18)])
def test_normals_follow_box_muller(isa, rows, size):
    mean, log_std = torch.randn(rows, size), 0.5 * torch.randn(rows, size)
    actions, log_probs = sample(mean, log_std)
    noise = references.drawn_normals(rows, size, KEY, STEP)
    assert_close(actions, mean + log_std.double().exp() * noise, 2e-6)
    expected = references.distribution(mean.double(), log_std.double()).log_prob(actions.double())
    assert_close(log_probs, expected, 2e-6)


def test_frequencies_match_and_impossible_classes_never_come(isa):
    probabilities = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0])
    actions, _ = sample(probabilities.log().repeat(100_000, 1))
    frequencies = actions.bincount(minlength=6) / 100_000
    assert ((frequencies == 0) == (probabilities == 0)).all()
    assert (frequencies - probabilities).abs().max() < 0.006


@pytest.mark.parametrize("size", [1, 7, 256, 1001])
def test_a_flat_buffer_gets_four_normals_from_each_stream(isa, size):
    core.draw_normals(found := torch.empty(size), 5, 9)
    expected = references.drawn_normals((size + 3) // 4, 4, 5, 9)
    assert_close(found, torch.as_tensor(expected).flatten()[:size], 1e-6)


def test_normals_are_standard_and_independent_across_dimensions_rows_and_steps():
    zeros = torch.zeros(50_000, 5)
    now, later = (sample(zeros, zeros, step=step)[0] for step in (0, 1))
    columns = torch.cat([now, now.roll(1, 0), later], 1)
    assert columns.mean(0).abs().max() < 0.02
    assert (columns.T.cov() - torch.eye(15)).abs().max() < 0.025
    assert (columns**4).mean().item() == pytest.approx(3, abs=0.06)


def test_a_sample_does_not_depend_on_the_batch_or_the_threads(isa):
    mean, log_std = torch.randn(2, 3000, 3)
    everything, _ = sample(mean, log_std, threads=1)
    assert torch.equal(sample(mean, log_std, threads=3)[0], everything)
    assert torch.equal(sample(mean[:5], log_std[:5])[0], everything[:5])


@pytest.mark.parametrize("row", [[0, math.nan], [math.inf, 0], [-math.inf, -math.inf]])
def test_outputs_that_make_no_distribution_are_refused(isa, row):
    with pytest.raises(FastRLError, match="NaN or an infinity"):
        Distribution(2, False).sample({"policy": torch.tensor([[0.0, 0.0], row])}, KEY, STEP)
