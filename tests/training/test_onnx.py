import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import fastrl
from fastrl import PPO, FastRLError

from support.on_policy import NORMALIZED
from support.toy_envs import Spaces

pytestmark = pytest.mark.slow

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

FAR = spaces.Box(1000, 1010, (3,))
UNEVEN = spaces.Box(np.float32([[-0.05, 0], [-9, -np.inf]]), np.float32([[0.05, 3], [-8, np.inf]]))


def exported(tmp_path, observations, actions, **settings):
    agent = PPO(lambda: Spaces(observations, actions), n_steps=8, learning_rate=1e-2, **settings)
    fastrl.export(agent.learn(128), tmp_path / "policy.onnx")
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()
    return agent, onnxruntime.InferenceSession(tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (FAR, UNEVEN, {**NORMALIZED, "reward_scale": 3, "shared_trunk": True, "activation": "elu"}),
        (spaces.Discrete(5, start=-2), spaces.Discrete(3, start=7), {"n_critic_updates": 1}),
        (
            spaces.Box(0, 255, (2, 4, 4), np.uint8),
            spaces.Discrete(4),
            {
                **NORMALIZED,
                "encoder": nn.Sequential(nn.Conv2d(2, 3, 3), nn.Dropout(), nn.Flatten()),
            },
        ),
        (FAR, UNEVEN, {**NORMALIZED, "baseline": "linear", "std_mode": "state_dependent"}),
    ],
    ids=["box", "discrete", "own module", "linear baseline"],
)
def test_the_model_acts_as_the_agent_does_at_any_batch_size(
    observations, actions, settings, tmp_path
):
    agent, session = exported(tmp_path, observations, actions, **settings)
    dtype = np.int64 if isinstance(observations, spaces.Discrete) else np.float32
    for count in (1, 50):
        batch = np.array([observations.sample() for _ in range(count)], dtype)
        action, value = session.run(["action", "value"], {"observation": batch})
        np.testing.assert_allclose(action, agent.predict(batch)[0], atol=1e-5)
        np.testing.assert_allclose(value, agent.value(batch), atol=1e-4)
        assert all(one in actions for one in action)


def test_a_policy_with_history_takes_the_latest_observations(tmp_path):
    settings = {**NORMALIZED, "frame_stack": 2, "obs_differences": 2}
    agent, session = exported(tmp_path, FAR, UNEVEN, **settings)
    recent, state = np.array([[FAR.sample() for _ in range(4)] for _ in range(6)]), None
    for step in range(4):
        expected, state = agent.predict(recent[:, step], state)
    (action,) = session.run(["action"], {"observation": recent})
    np.testing.assert_allclose(action, expected, atol=1e-5)


def test_a_module_that_cannot_be_exported_is_named(tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else -super().forward(x)

    with pytest.raises(FastRLError, match="torch cannot export these networks"):
        exported(tmp_path, FAR, spaces.Discrete(2), actor=Branching(3, 2))
