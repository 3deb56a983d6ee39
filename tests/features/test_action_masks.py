from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl import PPO, FastRLError

from support import off_policy, on_policy
from support.internals import backend_of
from support.rich_envs import MIXED, SMALL, VECTOR, Rich
from support.toy_envs import Counter, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
WAYS = ("key", "info", "method")


class Fixed(Counter):
    """Its mask is [1, 0, 1], and from its `at`-th step on, `later`."""

    def __init__(self, later=(1, 0, 1), at=2, actions=None):
        super().__init__(length=3, action_space=actions or Discrete(3))
        self.later, self.at = later, at

    def action_masks(self):
        return self.later if self.count >= self.at else [1, 0, 1]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("way", WAYS)
def test_no_action_is_illegal_in_training_or_evaluation(way, mode):
    make = partial(Rich, actions=MIXED, masks=way)
    env = make if mode is None else SyncVectorEnv([make] * 2, autoreset_mode=mode)
    agent = PPO(env, learning_rate=0.05, **SMALL).learn(48)
    assert backend_of(agent).net == "native"
    for deterministic in (True, False):
        result = fastrl.evaluate(agent, episodes=6, deterministic=deterministic)
        assert set(result.lengths) == {3, 5}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_at_a_rate_of_zero_the_ratio_is_one_and_the_entropy_is_the_legal_actions(backend):
    env = Fixed()
    settings = SMALL | {"n_envs": 1, "n_steps": 60, "learning_rate": 0, "net_backend": backend}
    (report,) = PPO(env, **settings).iterate(60)
    assert report["approx_kl"] < 1e-12 and report["clip_fraction"] == 0
    assert report["entropy"] == pytest.approx(np.log(2), abs=1e-3) and set(env.actions) == {0, 2}


@pytest.mark.parametrize("member", [*on_policy.MEMBERS, *off_policy.DISCRETE])
def test_every_discrete_algorithm_obeys_masks_and_both_networks_agree(member):
    is_off_policy = member in off_policy.MEMBERS
    make = off_policy.make if is_off_policy else on_policy.make
    env = partial(Rich, actions=Discrete(4) if is_off_policy else MIXED, masks="info")
    native, on_torch = (make(member, env, net_backend=b) for b in ("native", "torch"))
    before, steps = native.state_dict(), 40 if is_off_policy else 2 * on_policy.ROWS
    after = native.learn(steps).state_dict()
    assert not same_tensors(before, after)
    for name, weights in on_torch.learn(steps).state_dict().items():
        np.testing.assert_allclose(weights, after[name], atol=2e-3)


def test_acer_learns_as_if_an_action_that_is_never_legal_were_not_there():
    three, two = (
        off_policy.make("acer", make, trust_region=1e-4, ent_coef=0.1, max_grad_norm=None)
        for make in (partial(Fixed, (1, 1, 0), 0), Counter)
    )
    weights = three.state_dict()
    two.load_state_dict({n: w[:2] if "layers.1" in n else w for n, w in weights.items()})
    after = three.learn(60).state_dict()
    for name, found in two.learn(60).state_dict().items():
        np.testing.assert_allclose(found, after[name][: len(found)], atol=1e-5)


def test_predict_takes_masks_in_every_form(caplog):
    agent, seen = PPO(Rich(actions=MultiDiscrete([2, 3]), masks="info")), np.zeros((2, 3))
    parts = (np.array([0, 1]), np.array([0, 0, 1]))
    for deterministic in (True, False):
        for masks in ([0, 1, 0, 0, 1], parts):
            assert agent.predict(seen[0], None, None, deterministic, masks)[0].tolist() == [1, 2]
        masks = [parts, [True, False, False, True, False]]
        assert agent.predict(seen, None, None, deterministic, masks)[0].tolist() == [[1, 2], [0, 1]]
    assert not caplog.messages
    agent.predict(seen), agent.predict(seen)
    (message,) = caplog.messages
    assert "predict got no action_masks" in message


def test_predict_reads_the_observations_mask_and_masks_any_discrete_policy():
    for action, mask in enumerate(np.eye(3)):
        keyed = PPO(Rich(masks="key"))
        assert keyed.predict({"seen": np.zeros(3), "action_mask": mask})[0] == action
        assert keyed.predict({"seen": np.zeros(3)}, action_masks=mask)[0] == action
        assert PPO(Rich()).predict(np.zeros(3), action_masks=mask)[0] == action
        assert PPO(Rich()).predict(np.zeros((1, 3)), action_masks=mask)[0] == [action]


def test_masks_can_be_turned_off_and_an_empty_one_is_fine_at_the_end():
    env = Fixed()
    PPO(env, use_masks=False, n_steps=64).learn(64)
    assert 1 in env.actions
    assert PPO(Fixed([0, 0, 0], at=3), n_steps=64).learn(64).num_timesteps == 64


def test_probing_for_masks_adds_no_reset_to_an_environment_that_fastrl_makes():
    envs = [Counter(length=99) for _ in range(2)]
    PPO(iter(envs).__next__, **SMALL).learn(24)
    assert [envs[0].seeds[0] + 1] == envs[1].seeds and len(envs[0].seeds) == 1


def with_mask_space(space):
    env = Rich(masks="key")
    env.observation_space = Dict(seen=VECTOR, action_mask=space)
    return env


def predict(*arguments, way="info", **options):
    return PPO(Rich(masks=way)).predict(*arguments, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PPO(Fixed([0, 0, 0])).learn(8), "environment 0: the action mask allows no action"),
        (
            lambda: PPO(SyncVectorEnv([Fixed, partial(Fixed, [0] * 3)])).learn(8),
            "ment 1: .* no action",
        ),
        (
            lambda: PPO(Fixed([1, 1, 0, 0], 0, MultiBinary(2))).learn(8),
            "no action for entry 1 of the action",
        ),
        (lambda: PPO(Fixed([1, 1])).learn(8), r"has 2 entries, but Discrete\(3\) needs 3"),
        (lambda: PPO(SyncVectorEnv([Fixed, partial(Fixed, [1])])).learn(8), "has 1 entries"),
        (lambda: PPO(Fixed("all")).learn(8), "must be flags, not str"),
        (lambda: PPO(Fixed(None)).learn(8), "there is no action_masks"),
        (lambda: PPO(with_mask_space(Box(0, 1, (4,)))), "action_mask has 4 entries"),
        (lambda: fastrl.evaluate(PPO(Rich(masks="info")), Rich()), "there is no action_masks"),
        (lambda: predict(np.zeros(3), action_masks=[0, 0, 0]), "^the action mask allows no"),
        (lambda: predict(np.zeros(3), action_masks=[1, np.nan, 0]), "NaN"),
        (lambda: predict(np.zeros((2, 3)), action_masks=[1, 0, 1]), "for each of the 2"),
        (lambda: predict({"seen": np.zeros(3)}, way="key"), "lacks the key 'action_mask'"),
    ],
)
def test_bad_masks_are_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call()
