import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate
from gymnasium.wrappers import TransformObservation
from torch import nn

import fastrl
from fastrl import PPO, FastRLError

from support import off_policy
from support.internals import collect, policy_of
from support.rich_envs import IMAGE, MIXED, NESTED, SMALL, VECTOR, Rich
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
PAIRS = [
    (VECTOR, MultiDiscrete([[2, 3], [1, 4]], np.int8, start=[[0, -5], [9, 1]])),
    (MultiDiscrete([3, 2], start=[-1, 7]), MultiBinary((2, 2))),
    (MultiBinary(3), Tuple([Discrete(2), Tuple([Box(0, 1, ()), MultiBinary(1)])])),
    (NESTED, MIXED),
    (Tuple([IMAGE, VECTOR, Box(0, 255, (9, 8), np.uint8)]), Dict(a=VECTOR, b=Box(5, 6, (1, 2)))),
]


@pytest.mark.parametrize("settings", [{}, {"net_backend": "torch", "frame_stack": 2}], ids=str)
@pytest.mark.parametrize(("seen", "actions"), PAIRS, ids=range(len(PAIRS)))
def test_actions_lie_in_the_space_in_training_and_after_loading(seen, actions, settings, tmp_path):
    trained = PPO(lambda: Rich(seen, actions), normalize_obs=True, **SMALL, **settings).learn(48)
    trained.save(tmp_path / "agent")
    agent = fastrl.load(tmp_path / "agent")
    assert (agent.observation_space, agent.action_space) == (seen, actions)
    batch = batch_space(seen, 6).sample() if seen is not PAIRS[1][0] else [[1, 8]] * 6
    for deterministic in (True, False):
        assert actions.contains(agent.predict(seen.sample(), deterministic=deterministic)[0])
        chosen = agent.predict(batch, deterministic=deterministic)[0]
        assert sum(map(actions.contains, iterate(batch_space(actions, 6), chosen))) == 6
    np.testing.assert_array_equal(agent.value(batch), trained.value(batch))
    assert len(fastrl.evaluate(agent, lambda: Rich(seen, actions), 3).returns) == 3


def test_a_nested_observation_is_gymnasiums_flattening():
    agent, observation = PPO(Rich(NESTED)), NESTED.sample()
    expected = gymnasium.spaces.flatten(NESTED, observation)
    np.testing.assert_array_equal(policy_of(agent).preprocessor.encode(observation)[0][0], expected)


@pytest.mark.slow
def test_every_way_of_stepping_collects_the_same():
    def make():
        return Rich(NESTED, MIXED, masks="info", state="info")

    ways = [(make, {}), (make, {"env_workers": 2})]
    modes = (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)
    ways += [(SyncVectorEnv([make] * 2, autoreset_mode=mode), {}) for mode in modes]
    agents = [PPO(env, central_critic=True, **SMALL, **own).learn(48) for env, own in ways]
    for agent in agents:
        agent.close()
        assert same_tensors(agent.state_dict(), agents[0].state_dict())


def test_only_the_keys_that_are_named_are_normalised():
    seen = Dict(a=Box(1000, 1010, (1,)), b=Box(500, 600, (1,)))
    for backend in ("native", "torch"):
        settings = {"norm_obs_keys": "a", "net_arch": [], "net_backend": backend}
        agent = PPO(lambda: Rich(seen), normalize_obs=True, **SMALL | settings).learn(48)
        w = agent.state_dict()
        a = (1005 - w["obs_normalizer.mean"][0]) / w["obs_normalizer.variance"][0].sqrt()
        expected = w["critic.layers.0.weight"][0] @ torch.tensor([a, 550]).float()
        expected += w["critic.layers.0.bias"][0]
        assert agent.value({"a": [1005], "b": [550]}) == pytest.approx(float(expected), rel=1e-4)


def test_images_take_a_byte_a_pixel_and_come_back_whole():
    shape = (37, 41, 3)
    env, shown = Rich(Box(0, 255, shape, np.uint8)), []
    agent = PPO(
        TransformObservation(env, lambda x: shown.append(x) or x, None), n_steps=3, batch_size=3
    )
    shown.clear()
    stored = collect(agent).buffer["observations"][:, 0]
    assert stored[0].nbytes - np.prod(shape) < 4 and not stored.isfinite().all()
    np.testing.assert_array_equal(
        policy_of(agent).actor.input_spec.inputs(stored), np.reshape(shown[:3], (3, -1))
    )
    assert agent.state_dict()["encoder.towers.0.0.weight"].shape == (32, 3, 8, 8)


@pytest.mark.parametrize("frames", [1, 3])
def test_either_channel_order_learns_the_same(frames):
    first = Box(0, 255, (3, 5, 7), np.uint8)
    makers = (
        lambda: Rich(IMAGE),
        lambda: TransformObservation(Rich(IMAGE), lambda x: x.transpose(2, 0, 1), first),
    )
    agents = [PPO(make, frame_stack=frames, **SMALL).learn(48) for make in makers]
    torch.testing.assert_close(*(agent.state_dict() for agent in agents))
    assert agents[0].state_dict()["encoder.towers.0.0.weight"].shape[1] == 3 * frames


class Reader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer = nn.Linear(2 + 3 + 1, outputs)

    def forward(self, x):
        self.latest = {"image": x["image"].detach(), "class": x["rest"]["inner"][0].detach()}
        parts = x["rest"]["far"] / 1000, x["rest"]["inner"][0], x["image"].mean((1, 2, 3))[:, None]
        return self.layer(torch.cat(parts, 1) / 100)


@pytest.mark.parametrize(("part", "outputs"), [("encoder", 4), ("actor", 3), ("critic", 1)])
def test_custom_modules_get_the_spaces_structure(part, outputs):
    seen, module = Dict(image=IMAGE, rest=NESTED), Reader(outputs)
    before = module.layer.weight.clone()
    agent = PPO(lambda: Rich(seen), **{part: module}, **SMALL).learn(24)
    assert not module.layer.weight.equal(before)
    agent.predict(observation := seen.sample()), agent.value(observation)
    np.testing.assert_array_equal(module.latest["image"][0], observation["image"])
    assert module.latest["class"].argmax() + 4 == observation["rest"]["inner"][0]


@pytest.mark.parametrize("member", off_policy.MEMBERS)
def test_off_policy_agents_replay_images_as_bytes(member, tmp_path):
    seen = Dict(image=IMAGE, rest=NESTED)
    actions = Discrete(3) if member in off_policy.DISCRETE else Tuple([VECTOR, Box(5, 6, (1,))])
    agent = off_policy.make(member, lambda: Rich(seen, actions), normalize_obs=True).learn(40)
    assert off_policy.replay_of(agent)["observations"][0].nbytes == 108 + 4 * 12
    agent.save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent", lambda: Rich(seen, actions))
    assert loaded.value(observation := seen.sample()) == agent.value(observation)
    assert actions.contains(loaded.learn(20).predict(observation)[0])


def altered(change, seen=NESTED):
    return TransformObservation(Rich(seen), change, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PPO(Rich(Dict(a=VECTOR, b=Tuple([Text(3)])))), r"Text.* at \['b'\]\[0\]"),
        (lambda: PPO(altered(lambda x: {"far": x["far"]})).learn(8), "lacks the key 'inner'"),
        (lambda: PPO(altered(lambda x: x["far"])).learn(8), "must hold 'far', but is a ndarray"),
        (lambda: PPO(altered(lambda x: x + 0.5, IMAGE)).learn(8), r"\.5, which is not a uint8"),
        (
            lambda: PPO(Rich(NESTED)).predict({"far": [1, 2], "inner": (9, {})}),
            r"\[0\] 9 is not in",
        ),
        (lambda: PPO(Rich(NESTED)).predict({**NESTED.sample(), "far": [[1, 2]]}), "a batch of 1"),
        (lambda: PPO(Rich(NESTED), norm_obs_keys=["fat"]), "did you mean far"),
        (lambda: PPO(Rich(), cnn=True), "holds no image"),
        (lambda: PPO(Rich(IMAGE), cnn=True, net_backend="native"), "net_backend is native"),
        (lambda: PPO(Rich(actions=MIXED), actor=nn.Linear(3, 8)), r"shape \[2, 9\], not \[2, 8\]"),
        (lambda: PPO(Rich(NESTED), encoder=nn.Linear(3, 8)), r"encoder failed .*'far': \[2, 2\]"),
        (lambda: fastrl.SAC(Rich(actions=MIXED)), "needs Box actions.*trpo, npg$"),
        (lambda: fastrl.ACER(Rich(actions=MultiBinary(2))), "needs Discrete actions.*npg$"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call()
