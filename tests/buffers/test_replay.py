import numpy as np
import pytest
import torch

from fastrl import FastRLError, ReplayBuffer

from support.replay_checks import check_random_buffer
from support.toy_envs import same_tensors

COUNTER = {"observations": ((), torch.int32)}


def counting(capacity, inserts, envs=1, length=4, **options):
    buffer = ReplayBuffer(capacity, envs, COUNTER, **options)
    for step in range(inserts):
        now = 1000 * np.arange(envs) + step + 10 * (step // length)
        ends = [step % length == length - 1] * envs
        buffer.add(
            observations=now,
            next_observations=now + 1,
            rewards=now,
            terminated=ends,
            truncated=[0] * envs,
        )
    return buffer


def test_samples_match_a_list_of_what_was_added():
    rng = np.random.default_rng(0)
    for _ in range(40):
        check_random_buffer(rng)


def test_wrapping_around_keeps_each_next_observation():
    buffer = counting(5, 12)
    batch = buffer.sample(200)
    assert len(buffer) == 5 and set(batch["observations"].tolist()) == {17, 28, 29, 30, 31}
    assert (batch["next_observations"] == batch["observations"] + 1).all()
    assert batch["discounts"].unique().tolist() == [0, pytest.approx(0.99)]


def test_draws_are_uniform_and_follow_the_seed():
    buffer = counting(30, 7, envs=2)
    buffer.add(
        observations=[5, 6],
        next_observations=[0, 0],
        rewards=[0, 0],
        terminated=[0, 0],
        truncated=[0, 0],
        valid=[1, 0],
    )
    counts = buffer.sample(150_000)["observations"].unique(return_counts=True)[1]
    assert len(counts) == 15 and (counts - 10_000).abs().max() < 400
    first, again, other = (counting(9, 9, seed=seed) for seed in (0, 0, 1))
    batch = first.sample(50)
    assert same_tensors(batch, again.sample(50))
    assert not same_tensors(batch, other.sample(50)) and not same_tensors(batch, first.sample(50))


@pytest.mark.parametrize(
    ("shape", "dtype", "length"),
    [((3,), torch.float32, 200), ((20, 20), torch.uint8, 30), ((64,), torch.float32, 2)],
)
def test_memory_stays_within_a_fifth_of_the_data(shape, dtype, length):
    buffer = ReplayBuffer(
        2000, 4, {"observations": (shape, dtype), "actions": ((1,), torch.float32)}
    )
    frames, zeros = torch.zeros(4, *shape, dtype=dtype), torch.zeros(4)
    for step in range(1500):
        ends = zeros + (step % length == 0)
        buffer.add(
            observations=frames,
            next_observations=frames,
            actions=zeros[:, None],
            rewards=zeros,
            terminated=zeros,
            truncated=ends,
        )
    # An observation, an action, a reward and a byte of flags, and each episode's last observation.
    needed = 2000 * (frames[0].nbytes * (1 + 1 / length) + 4 + 4 + 1)
    assert 0.95 * needed < buffer.nbytes < 1.2 * needed


@pytest.mark.parametrize(("capacity", "envs"), [(60, 1), (60, 5), (8, 3)])
def test_a_state_dict_loads_into_another_capacity_and_number_of_envs(capacity, envs, caplog):
    buffer = ReplayBuffer(capacity, envs, COUNTER)
    buffer.load_state_dict(counting(30, 25, envs=3).state_dict())
    batch = buffer.sample(2000, n_steps=3, gamma=1)
    assert len(buffer) == len(batch["observations"].unique()) == (30 if capacity == 60 else 9)
    spans = batch["next_observations"] - batch["observations"]
    assert (batch["rewards"] == spans * batch["observations"] + spans * (spans - 1) / 2).all()
    assert len(caplog.messages) == (capacity == 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": None}, "add needs observations"),
        ({"observation": [1]}, "did you mean observations"),
        ({"rewards": [1, 2]}, r"rewards must have shape \[1\]"),
        ({"observations": [0.5]}, "cannot take"),
        ({"next_observations": [2**40]}, "cannot take"),
        ({"terminated": "yes"}, "not an array of numbers"),
        ({"rewards": torch.zeros(1, device="meta")}, "with values"),
    ],
)
def test_a_bad_step_is_named_and_adds_nothing(change, message):
    buffer = counting(5, 2)
    step = dict.fromkeys(
        ("observations", "next_observations", "rewards", "terminated", "truncated"), (0,)
    )
    with pytest.raises(FastRLError, match=message):
        buffer.add(**{name: value for name, value in (step | change).items() if value is not None})
    assert len(buffer) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ReplayBuffer(1e15, 1, COUNTER),
            "1,000,000,000,000,000 transitions would need 10.7 PiB",
        ),
        (lambda: ReplayBuffer(0, 1, COUNTER), "capacity"),
        (lambda: ReplayBuffer(5, 1, {"actions": ((), torch.int64)}), 'must have "observations"'),
        (lambda: ReplayBuffer(5, 1, COUNTER | {"rewards": ((), torch.float32)}), "cannot be named"),
        (lambda: counting(5, 0).sample(1), "empty"),
        (lambda: counting(5, 1).sample(1, gamma=2), "gamma"),
        (lambda: counting(5, 1).sample(2**32, length=2**20), "of memory"),
        (lambda: counting(5, 1).load_state_dict({"lengths": 1}), "must map names"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(FastRLError, match=message):
        call()


def test_a_damaged_state_is_refused_before_anything_changes():
    buffer, state = counting(9, 3), counting(9, 7).state_dict()
    damaged = [state | {"lengths": torch.tensor([8, -1])}, state | {"more": torch.zeros(7)}]
    damaged.append(state | {"breaks": state["breaks"].roll(1)})
    for name in state.keys() - {"draws"}:
        damaged += [state | {name: state[name][1:]}, {n: t for n, t in state.items() if n != name}]
    for wrong in damaged:
        with pytest.raises(FastRLError, match="stored replay buffer"):
            buffer.load_state_dict(wrong)
    assert len(buffer) == 3
