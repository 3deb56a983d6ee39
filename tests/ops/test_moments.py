import numpy as np
import pytest
import torch

from fastrl import FastRLError
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._models.normalizers import MinibatchStandardizer, RunningMoments

from support import cases


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_matches_float64_over_uneven_batches(isa, dtype, offset):
    rng = np.random.default_rng(0)
    for width in (1, 3, 8, 17):
        moments, seen = RunningMoments(width), []
        for count in rng.choice(cases.ODD_SIZES, 8):
            table = (offset + torch.randn(count, width, dtype=torch.float64)).to(dtype)
            rows = torch.randperm(count)[: count // 2] if rng.integers(2) else None
            moments.update(table, rows)
            seen.append(table if rows is None else table[rows])
        everything = torch.cat(seen).double().numpy()
        assert moments.count == len(everything)
        np.testing.assert_allclose(moments.mean, everything.mean(0), rtol=1e-12, atol=1e-14)
        np.testing.assert_allclose(moments.variance, everything.var(0), rtol=1e-8)


def test_a_constant_feature_has_variance_zero(isa):
    moments = RunningMoments(2)
    for count in (3, 1000, 7):
        moments.update(torch.tensor([[0.1, 1e9 / 3]], dtype=torch.float64).repeat(count, 1))
    assert moments.variance.tolist() == [0, 0]
    assert moments.mean.tolist() == [0.1, 1e9 / 3]


def test_counts_past_two_to_the_31():
    moments = RunningMoments(1)
    moments.count.fill_(2**40)
    moments.update(torch.full((1, 1), 2.0**20))
    assert moments.count.item() == 2**40 + 1
    assert moments.mean.item() == pytest.approx(2.0**-20)
    assert moments.variance.item() == pytest.approx(2.0)


def test_nan_is_refused_before_anything_changes():
    moments = RunningMoments(2)
    with pytest.raises(FastRLError, match="column 1 holds NaN"):
        moments.update(torch.tensor([[5, 1], [5, torch.nan]]))
    assert moments.count == 0 and moments.mean.tolist() == [0, 0]


@pytest.mark.parametrize("offset", [0, 1e4])
def test_each_minibatch_is_standardised_on_its_own(isa, offset):
    field, order, bounds = torch.randn(90) + offset, torch.randperm(90)[:80], [0, 0, 1, 3, 70, 80]
    original, expected = field.clone(), field.double()
    for rows in (order[1:3], order[3:70], order[70:]):
        expected[rows] = (expected[rows] - expected[rows].mean()) / expected[rows].std()
    standardizer = MinibatchStandardizer(field, order, bounds, SINGLE_PROCESS)
    standardizer.apply()
    torch.testing.assert_close(field.double(), expected, rtol=0, atol=1e-5)
    standardizer.close()
    assert field.equal(original)


@pytest.mark.parametrize(
    ("order", "bounds"), [([0, 4], [0, 2]), ([0, 1], [0, 3]), ([0], [0, 2, 1])]
)
def test_rows_outside_the_field_are_refused(order, bounds):
    with pytest.raises(FastRLError, match=r"outside|must rise"):
        MinibatchStandardizer(torch.zeros(4), torch.tensor(order), bounds, SINGLE_PROCESS).apply()
