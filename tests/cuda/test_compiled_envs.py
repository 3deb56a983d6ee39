"""A `CompiledEnv` steps on the CPU, and the GPU's collector copies each step."""

import pytest
import torch

from support import on_policy
from support.compiled_envs import Queue, Slider


@pytest.mark.parametrize("env", [Queue, Slider])
def test_it_trains_as_the_interpreted_version_does(compiled_gpu, compiled_cache, env):
    agents = [
        on_policy.make("ppo", env, device="cuda", env_backend=backend)
        for backend in ("numba", "gymnasium")
    ]
    for agent in agents:
        on_policy.updates(agent)
    assert agents[0].backend["collector"] == "python"
    assert any("steps on the CPU" in reason for reason in agents[0].backend["fallbacks"])
    torch.testing.assert_close(*(agent.state_dict() for agent in agents), rtol=0, atol=0)
