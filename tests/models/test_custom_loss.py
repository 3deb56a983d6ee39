import pytest
import torch

import fastrl
from fastrl import FastRLError, ops

from support import on_policy
from support.toy_envs import same_tensors


def rewritten(outputs, batch, loss):
    recorded = (batch[name] for name in ("actions", "log_probs", "advantages", "returns"))
    heads = outputs["policy"], outputs["log_std"], outputs["value"][:, 0]
    return ops.reference.ppo_loss_gaussian(*heads, *recorded, normalize_advantage=False)[0]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ppos_loss_written_out_learns_what_ppo_does(backend):
    agents = (
        on_policy.make("ppo", "Pendulum-v1", net_backend=backend, loss=f) for f in (None, rewritten)
    )
    torch.testing.assert_close(*(agent.learn(256).state_dict() for agent in agents))


@pytest.mark.parametrize("member", ["kl_penalty", "ewma", "ppg", "a2c"])
def test_the_built_in_loss_that_it_gets_is_the_whole_of_it(member):
    agents = (on_policy.make(member, loss=f) for f in (None, lambda outputs, batch, loss: loss))
    torch.testing.assert_close(*(agent.learn(256).state_dict() for agent in agents))


def test_a_checkpoint_acts_without_it_and_asks_for_it_to_train(tmp_path):
    agent = on_policy.make("ppo", "Pendulum-v1", loss=rewritten).learn(128)
    agent.save(tmp_path / "agent")
    assert fastrl.load(tmp_path / "agent").predict([1, 0, 0])[0] == agent.predict([1, 0, 0])[0]
    with pytest.raises(FastRLError, match=r"fastrl.load\(path, loss=...\)"):
        fastrl.load(tmp_path / "agent").learn(128)
    resumed = fastrl.load(tmp_path / "agent", loss=rewritten).learn(128)
    assert same_tensors(resumed.state_dict(), agent.learn(128).state_dict())


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("mse", "loss must be a Python function"),
        (lambda outputs, batch, loss: loss.item(), "must return one number"),
        (lambda outputs, batch, loss: loss.detach(), "depends on the outputs"),
        (lambda outputs, batch, loss: outputs["value"], r"of shape \[48, 1\]"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises(FastRLError, match=message):
        on_policy.make("ppo", loss=loss).learn(128)
