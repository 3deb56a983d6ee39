import collections

import numpy as np
import pytest
import torch

from fastrl import FastRLError, RolloutBuffer
from fastrl._buffers.rollout import shuffle

FIELDS = {
    "image": ((3, 5), torch.uint8),
    "reward": ((), torch.float32),
    "row": ((), torch.int64),
    "done": ((), torch.bool),
}


def filled(seed=0):
    buffer = RolloutBuffer(7, 3, FIELDS, seed=seed)
    for step in range(7):
        rows = np.arange(3) + 3 * step
        image = np.broadcast_to(rows.astype(np.uint8)[:, None, None], (3, 3, 5))
        buffer.record(
            step, image=image, reward=rows / 2, row=torch.tensor(rows), done=rows % 2 == 0
        )
    return buffer


def test_fields_are_time_major_views_of_fixed_memory():
    buffer = RolloutBuffer(7, 3, FIELDS)
    view = buffer["reward"]
    source = np.arange(6.0)[::-2]
    buffer.record(4, reward=source)
    source[:] = -1
    assert view.shape == (7, 3) and view[4].tolist() == [5, 3, 1]
    view[0, 1] = 9
    assert buffer.gather(torch.tensor([1, 12]))["reward"].tolist() == [9, 5]
    with pytest.raises(RuntimeError, match="not resizable"):
        view.resize_(10_000)


def test_an_epoch_visits_each_sample_once_with_its_fields_together():
    batches = list(filled().minibatches(4))
    assert [len(batch["row"]) for batch in batches] == [4, 4, 4, 4, 4, 1]
    assert sorted(torch.cat([batch["row"] for batch in batches]).tolist()) == list(range(21))
    for batch in batches:
        assert torch.equal(batch["reward"], batch["row"] / 2)
        assert torch.equal(batch["done"], batch["row"] % 2 == 0)
        assert (batch["image"] == batch["row"][:, None, None]).all()


def test_the_order_depends_on_the_seed_and_the_epoch():
    def orders(seed):
        buffer = filled(seed)
        return [next(buffer.minibatches(21))["row"].tolist() for _ in range(2)]

    assert orders(0) == orders(0)
    assert len({tuple(order) for order in orders(0) + orders(1)}) == 4


def test_samples_that_are_not_valid_are_left_out():
    buffer = filled()
    (batch,) = buffer.minibatches(100, valid=buffer["done"])
    assert sorted(batch["row"].tolist()) == list(range(0, 21, 2))


def test_a_large_gather_on_threads():
    torch.set_num_threads(3)
    buffer = RolloutBuffer(500, 4, {"x": ((301,), torch.float32)})
    rows = torch.randint(2000, (3001,))
    assert torch.equal(buffer["x"].normal_().flatten(0, 1)[rows], buffer.gather(rows)["x"])


def test_every_permutation_is_equally_likely():
    counts = collections.Counter()
    for step in range(12_000):
        rows = torch.arange(4)
        shuffle(rows, 7, step)
        counts[tuple(rows.tolist())] += 1
    assert len(counts) == 24
    # Chi-squared with 23 degrees of freedom passes 50 once in a thousand.
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.record(7, reward=np.zeros(3)), "step must be from 0 to 6"),
        (lambda b: b.record(0, reward=np.zeros(1)), r"reward must have shape \[3\], not \[1\]"),
        (lambda b: b.record(0, row=np.zeros(3)), "cannot take torch.float64"),
        (lambda b: b.record(0, reward=["a"] * 3), "not an array of numbers"),
        (lambda b: b.record(0, rewards=np.zeros(3)), "did you mean reward"),
        (lambda b: b.gather(torch.tensor([21])), "row 21 is outside"),
        (lambda b: b.minibatches(0), "batch_size must be"),
        (lambda b: b.minibatches(2, valid=torch.ones(7, 3)), "valid must be booleans"),
        (lambda b: RolloutBuffer(0, 1, FIELDS), "n_steps must be"),
        (lambda b: RolloutBuffer(1, 1, {"x": (3,)}), "field x must be"),
        (lambda b: RolloutBuffer(10**9, 10**6, FIELDS), r"would need 24\.9 PiB"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call(filled())
