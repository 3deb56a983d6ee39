"""On a GPU: changing settings, adding demonstrations, and copying an agent or its policy."""

import copy

import numpy as np
import pytest
import torch

from support.cuda_graphs import ImitatedGraphs
from support.internals import snapshot_of
from support.setting_changes import CHANGES, make, train
from support.toy_envs import same_tensors

# The first entry of each, which has the most settings.
FIRST_CHANGES = {member: (base, changes) for member, base, changes in reversed(CHANGES)}


@pytest.mark.parametrize("member", ["ppo", "sac"])
def test_changed_settings_reach_the_fused_update_and_the_graphs(compiled_gpu, member, monkeypatch):
    """A copy has bound and captured nothing, so it has only the new values."""
    monkeypatch.setattr(compiled_gpu, "graph_api", compiled_gpu.graph_api or ImitatedGraphs())
    base, changes = FIRST_CHANGES[member]
    agent = train(make(member, **base, device=str(compiled_gpu.device)))
    assert agent.backend["update"] == ("fused" if member == "ppo" else "python")
    unchanged = copy.deepcopy(agent)
    agent.update_settings(**changes)
    twin = copy.deepcopy(agent)
    assert same_tensors(snapshot_of(train(agent)).tensors, snapshot_of(train(twin)).tensors)
    assert not same_tensors(agent.state_dict(), train(unchanged).state_dict())
    seen, actions = np.ones((2, *agent.observation_space.shape)), [agent.action_space.sample()] * 2
    found = agent.to_torch().log_prob(seen, actions).detach().double()
    torch.testing.assert_close(found.numpy(), agent.log_prob(seen, actions), rtol=1e-4, atol=1e-4)


def test_demonstrations_enter_a_prioritised_buffer(compiled_gpu):
    agent = make("dqn", prioritized_replay=True, device=str(compiled_gpu.device)).learn(20)
    seen, ends = np.arange(28.0).reshape(7, 4), np.arange(7) == 3
    steps = {"observations": seen, "next_observations": seen + 4, "rewards": seen[:, 0] + 50}
    agent.replay_buffer.add(**steps, actions=[1] * 7, terminated=ends, truncated=0 * ends)
    batch = agent.learn(20).replay_buffer.sample(200)
    is_added = batch["rewards"] >= 50
    assert set(batch["rewards"][is_added].tolist()) == set(steps["rewards"])
    assert batch["next_observations"][is_added, 0].equal(batch["rewards"][is_added] - 46)
    assert (agent.replay_buffer.state_dict()["priorities"] > 9).sum() == 7
