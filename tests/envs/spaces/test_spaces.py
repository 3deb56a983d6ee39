import inspect

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text

import fastrl
from fastrl import PPO, FastRLError

from support.internals import collect, policy_of
from support.toy_envs import Counter, Spaces

PLAIN = Box(-1, 1, (3,))
ACTION_SPACES = [
    Discrete(1),
    Discrete(4, start=-7),
    Box(-1, 1, ()),
    Box(0.1, 0.3, (2, 3), np.float64),
    Box(-0.1, 0.1, (2,), np.float16),
    Box(np.float32([-3, 5, 2]), np.float32([-2, np.inf, 2])),
    Box(-np.inf, np.inf, (2,)),
    Box(-3.4e38, 3.4e38, (2,)),
]
if "dtype" in inspect.signature(Discrete.__init__).parameters:
    ACTION_SPACES.append(Discrete(3, start=250, dtype=np.uint8))
OBSERVATION_SPACES = [
    Discrete(5, start=-2),
    Box(-1, 1, ()),
    Box(0, 255, (4, 3, 2), np.uint8),
    Box(-np.inf, np.inf, (2,), np.float64),
    Box(0, 1, (2,), np.bool_),
    Box(np.array([-5, 0]), np.array([0, 2**62]), dtype=np.int64),
]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    "spaces",
    [(PLAIN, a) for a in ACTION_SPACES] + [(o, PLAIN) for o in OBSERVATION_SPACES],
    ids=str,
)
def test_actions_lie_in_the_space_in_training_and_after_loading(spaces, backend, tmp_path):
    observations, actions = spaces
    agent = PPO(Spaces(*spaces), n_steps=16, batch_size=8, n_epochs=1, net_backend=backend)
    agent.learn(16).save(tmp_path / "agent")
    agent = fastrl.load(tmp_path / "agent")
    assert (agent.observation_space, agent.action_space) == spaces
    batch = np.stack([observations.sample() for _ in range(6)])
    for deterministic in (True, False):
        assert actions.contains(agent.predict(batch[0], deterministic=deterministic)[0])
        chosen, state = agent.predict(batch, deterministic=deterministic)
        assert state is None and chosen.shape == (6, *actions.shape)
        assert all(actions.contains(chosen[i, ...]) for i in range(6))
    assert agent.value(batch).shape == (6,) and agent.value(batch[0]).shape == ()


@pytest.mark.parametrize(
    "space",
    [
        Dict(),
        Sequence(PLAIN),
        Text(3),
        Box(0, 1, (0,)),
    ],
    ids=str,
)
def test_other_spaces_are_refused_by_name(space):
    for kind, spaces in (("observation", (space, PLAIN)), ("action", (PLAIN, space))):
        with pytest.raises(FastRLError, match=f"{kind} space {type(space).__name__}"):
            PPO(Spaces(*spaces))


def test_actions_are_clipped_only_on_the_way_to_the_environment():
    env = Counter(action_space=Box(-0.1, 0.2, (2,)))
    stored = collect(PPO(env, n_steps=64)).buffer["actions"][:, 0].numpy()
    assert stored.max() > 1
    np.testing.assert_array_equal(env.actions, stored.clip(-0.1, 0.2))


def test_a_flat_observation_may_come_in_any_layout_but_only_in_its_shape():
    table, wanted = np.zeros((2, 5), np.float32), np.float32([1, -2, 3])
    write = policy_of(PPO(Spaces(PLAIN, PLAIN))).layout.codec.observations.writer(table)
    strided, reversed_ = wanted.repeat(2)[::2], wanted[::-1].copy()[::-1]
    for given in (wanted, strided, reversed_, *map(wanted.astype, (">f4", "f8", "i4")), [1, -2, 3]):
        table.fill(9)
        write(1, given)
        assert table.tolist() == [[9] * 5, [1, -2, 3, 9, 9]]
    for given in (wanted[:1], wanted[None], wanted[:, None], wanted[0], wanted.tobytes(), None):
        with pytest.raises(FastRLError, match="observation"):
            write(0, given)


def test_discrete_observations_are_one_hot():
    agent = PPO(Spaces(Discrete(3, start=5), PLAIN), n_steps=64)
    assert policy_of(agent).preprocessor.encode([7, 5])[0].tolist() == [[0, 0, 1], [1, 0, 0]]
    stored = collect(agent).buffer["observations"][:, 0]
    assert stored.unique(dim=0).tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    with pytest.raises(FastRLError, match="observation 8 is not in Discrete"):
        agent.predict(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.predict(np.zeros(4)), r"shape \(4,\), but the space's is \(3,\)"),
        (lambda agent: agent.value(np.zeros((2, 2, 3))), "shape"),
        (lambda agent: agent.predict([0, np.nan, 0]), "NaN"),
        (lambda agent: agent.predict((np.zeros(3), {})), "array of numbers"),
        (lambda agent: agent.predict(np.zeros(3), state=np.zeros(3)), "state must be None"),
        (lambda agent: agent.predict(np.zeros(3), action_masks=[1, 0]), "action_masks"),
    ],
)
def test_bad_input_to_predict(call, message):
    with pytest.raises(FastRLError, match=message):
        call(PPO(Spaces(PLAIN, PLAIN)))
