import copy
import pickle
import zlib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import fastrl
from fastrl import FastRLError
from fastrl._envs.native.registry import GYMNASIUM_EQUIVALENTS, NATIVE_ENVS

DATA = Path(__file__).parents[2] / "data"


def started(env_id="CartPole-v1", count=3, **kwargs):
    envs = fastrl.envs.make(env_id, count, "native", **kwargs)
    envs.reset(seed=0)
    return envs


def play(envs, steps):
    envs.action_space.seed(0)
    return np.array(
        [np.column_stack(envs.step(envs.action_space.sample())[:4]) for _ in range(steps)]
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_modes_behave_as_gymnasiums(mode):
    both = [
        fastrl.envs.make("CartPole-v1", 4, backend, autoreset_mode=mode, max_episode_steps=15)
        for backend in ("native", "gymnasium")
    ]
    assert isinstance(both[0], VectorEnv) and isinstance(both[1], SyncVectorEnv)
    assert both[0].metadata["autoreset_mode"] is mode and both[0].spec.id == "CartPole-v1"
    assert np.array_equal(*(envs.reset(seed=3)[0] for envs in both))
    ends = 0
    for actions in np.random.default_rng(0).integers(2, size=(80, 4)):
        (*ours, info), (*theirs, expected_info) = (envs.step(actions) for envs in both)
        for found, expected in zip(ours, theirs, strict=True):
            assert found.dtype == expected.dtype and np.array_equal(found, expected)
        np.testing.assert_equal(
            {k: list(v) for k, v in info.items()}, {k: list(v) for k, v in expected_info.items()}
        )
        ended = ours[2] | ours[3]
        ends += ended.sum()
        if mode is AutoresetMode.DISABLED and ended.any():
            assert np.array_equal(*(e.reset(options={"reset_mask": ended})[0] for e in both))
    assert ends >= 16


def test_gymnasiums_wrappers_work_on_it():
    wrappers = gymnasium.wrappers.vector
    envs = fastrl.envs.make("Pendulum-v1", 2, max_episode_steps=5)
    envs = wrappers.RecordEpisodeStatistics(
        wrappers.NormalizeObservation(wrappers.ClipAction(envs))
    )
    envs.reset(seed=0)
    *_, info = [envs.step(np.full((2, 1), 9.0)) for _ in range(5)][-1]
    assert info["episode"]["l"].tolist() == [5, 5]


def test_seeds():
    envs, other = started(), started()
    assert np.array_equal(envs.reset()[0], other.reset()[0])
    mixed, plain = envs.reset(seed=[9, None, np.int64(9)])[0], other.reset()[0]
    assert np.array_equal(mixed[0], mixed[2]) and np.array_equal(mixed[1], plain[1])
    unseeded = np.concatenate([fastrl.envs.make("CartPole-v1", 3).reset()[0] for _ in range(2)])
    assert len(np.unique(unseeded, axis=0)) == 6


def test_what_it_returns_is_not_changed_later():
    envs = started()
    first = envs.step([0, 1, 0])[:4]
    kept = copy.deepcopy(first)
    play(envs, 40)
    assert all(map(np.array_equal, first, kept))


@pytest.mark.parametrize(
    "actions", [(1, 0, 1), np.array([1, 0, 1], np.uint8), [1.0, 0.0, 1.0], torch.tensor([1, 0, 1])]
)
def test_actions_may_be_any_array_of_numbers(actions):
    assert np.array_equal(started().step(actions)[0], started().step(np.array([1, 0, 1]))[0])


@pytest.mark.parametrize(
    ("env_id", "actions", "message"),
    [
        (
            "CartPole-v1",
            [0, 2, 0],
            "environment 1: the action is 2, not a whole number from 0 to 1",
        ),
        ("CartPole-v1", [0, 0, -1], "environment 2: the action is -1"),
        ("CartPole-v1", [0, 0.5, 0], "environment 1: the action is 0.5"),
        ("CartPole-v1", [0, 0, 2**32], "environment 2"),
        ("LunarLander-v3", [0, 0, np.nan], "environment 2: the action is NaN"),
        ("Pendulum-v1", [[0], [np.nan], [0]], "environment 1: the action holds NaN"),
        ("Pendulum-v1", [[0], [0], [2.001]], "environment 2: .* outside -2 to 2"),
        ("LunarLanderContinuous-v3", [[0, 0], [0, -np.inf], [0, 0]], "environment 1: .*-inf"),
        ("LunarLanderContinuous-v3", [[0, 0], [0, 0], [0]], r"environment 2: .*shape \(1,\)"),
        ("Pendulum-v1", [0, 0, 0], r"environment 0: .* actions of shape \(3, 1\)"),
        ("CartPole-v1", [0, 0], "environment 2 has no action"),
        ("CartPole-v1", [0] * 4, "there is no environment 3"),
        ("CartPole-v1", 0, "environment 0 has no action"),
        ("CartPole-v1", [0, None, 0], "environment 1: the action None is not numeric"),
    ],
)
def test_a_bad_action_is_named_and_changes_nothing(env_id, actions, message):
    envs = started(env_id)
    before = envs.get_state()
    with pytest.raises(FastRLError, match=message):
        envs.step(actions)
    assert envs.get_state() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": [1, 2]}, "2 seeds for 3"),
        ({"seed": [1, 2, -3]}, r"seed\[2\] must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"seed": 1, "options": {"x_init": 1}}, "no reset option 'x_init'"),
        ({"options": {"low": 1}}, "low .* is above high"),
        ({"options": {"low": np.nan}}, "low must be a finite number"),
        ({"options": {"reset_mask": [1, 0, 1]}}, "reset_mask must be 3 bools"),
    ],
)
def test_a_bad_reset_changes_nothing(arguments, message):
    envs = started()
    before = envs.get_state()
    with pytest.raises(FastRLError, match=message):
        envs.reset(**arguments)
    assert envs.get_state() == before


def test_steps_need_a_reset():
    with pytest.raises(FastRLError, match="needs a reset"):
        fastrl.envs.make("CartPole-v1").step([0])
    envs = started(autoreset_mode="Disabled", max_episode_steps=1)
    envs.step([0, 0, 0])
    envs.reset(options={"reset_mask": np.array([True, False, True])})
    with pytest.raises(FastRLError, match="environment 1: its episode has ended"):
        envs.step([0, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "FrozenLake-v1"}, "FrozenLake-v1 has no native version"),
        ({"id": "CartPol-v1"}, "did you mean CartPole-v1"),
        ({"id": None}, "id must be"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"num_envs": 10**12}, "TiB of memory"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"autoreset_mode": "later"}, "NextStep, SameStep, Disabled"),
        ({"gravty": -1}, "does not take gravty .*takes gravity"),
        ({"render_mode": "human"}, "does not take render_mode"),
        ({"gravity": 0}, "gravity must be above -12 and below 0"),
        ({"wind_power": np.nan}, "wind_power must be a finite number"),
        ({"enable_wind": 2}, "enable_wind must be true or false"),
        ({"continuous": "false"}, "continuous must be true or false, not the text"),
        ({"gravity": "-5"}, "gravity must be a number, not the text"),
    ],
)
def test_what_cannot_be_made_is_refused(arguments, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.envs.make(**{"id": "LunarLander-v3", "backend": "native", **arguments})


@pytest.mark.parametrize("env_id", NATIVE_ENVS)
def test_a_state_brings_back_the_same_future(env_id):
    envs = started(env_id, 9, max_episode_steps=90)
    last = play(envs, 90)[-1]
    state, clones = envs.get_state(), [copy.deepcopy(envs), pickle.loads(pickle.dumps(envs))]
    future = play(envs, 120)
    fresh = fastrl.envs.make(env_id, 9, max_episode_steps=90)
    for restored in (envs, fresh):
        assert np.array_equal(restored.set_state(state), last[:, :-3])
    assert all(np.array_equal(play(other, 120), future) for other in (envs, fresh, *clones))


@pytest.mark.parametrize(
    "env_id", [env_id for env_id in NATIVE_ENVS if env_id in GYMNASIUM_EQUIVALENTS]
)
def test_version_1_states_still_restore(env_id):
    with np.load(DATA / "env_states_v1.npz") as stored:
        state, actions, future = (stored[f"{env_id}/{n}"] for n in ("state", "actions", "future"))
    envs = fastrl.envs.make(env_id, 2, max_episode_steps=80)
    envs.set_state(state.tobytes())
    found = [np.column_stack(envs.step(batch)[:4]) for batch in actions]
    np.testing.assert_allclose(found, future, atol=1e-4)


def resealed(state, old, new):
    content = state[:-4].replace(old, new)
    return content + zlib.crc32(content).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state[:-9], "damaged or cut short"),
        (lambda state: state[:-9] + b"?" + state[-8:], "damaged"),
        (lambda state: {"state": state}, "this dict is not a state"),
        (lambda state: resealed(state, b'"version": 1', b'"version": 2'), "newer fastrl"),
        (lambda _: started("Acrobot-v1").get_state(), "environment is Acrobot-v1"),
        (lambda _: started("Pendulum-v1", 2).get_state(), "num_envs is 2, but here it is 3"),
        (lambda _: started("Pendulum-v1", g=1).get_state(), "g is 1.0, but here it is 10"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    envs = started("Pendulum-v1")
    before = envs.get_state()
    with pytest.raises(FastRLError, match=message):
        envs.set_state(spoil(before))
    assert envs.get_state() == before


@pytest.mark.parametrize("env_id", NATIVE_ENVS)
def test_no_state_can_crash_or_hang_a_step(env_id):
    envs, rng = started(env_id, 40), np.random.default_rng(0)
    words = envs._envs.records.view(np.float32)
    for odd in (np.nan, np.inf, -1e30, 1e6, 3, -2, 0):
        play(envs, 3)
        words[rng.random(words.shape) < (0.1 if odd else 1)] = odd
    assert play(envs, 1).shape[:2] == (1, 40)
    assert np.isfinite(envs.reset(seed=0)[0]).all()
