import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastrl
from fastrl import PPO, FastRLError
from fastrl._algos.common.sgd import Minibatches
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._models.losses.ppo import PpoLoss

from support import on_policy, references
from support.internals import collect, collect_and_postprocess, collector_of, policy_of
from support.networks import assert_gradients, float64_weights
from support.references import assert_close
from support.rich_envs import IMAGE, MIXED, SMALL, Rich
from support.toy_envs import Counter, in_turn, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
KINDS, BACKENDS = ("lstm", "gru"), ("native", "torch")


def uneven(kind, **settings):
    envs = in_turn(Counter(3, "truncated", offset=1), Counter(5, offset=-2))
    own = {"n_envs": 2, "n_steps": 4, "batch_size": 4, "rnn": kind, "rnn_size": 5, "net_arch": [4]}
    return PPO(envs, **own | settings)


def in_sequences(agent):
    return collect_and_postprocess(agent)


def heads(weights, x, hidden_states):
    """One step of both networks: their outputs, and their next hidden states."""
    steps = [
        references.recurrent_step(weights, f"{part}_rnn", x.double(), state)
        for part, state in zip(("actor", "critic"), hidden_states, strict=True)
    ]
    outputs = [
        references.mlp_outputs(
            {n: w for n, w in weights.items() if n.startswith(f"{part}.")}, h[None], "tanh"
        )
        for part, (h, _) in zip(("actor", "critic"), steps, strict=True)
    ]
    return outputs[0]["policy"][0], outputs[1]["value"][0, 0], [state for _, state in steps]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_only_a_finished_episodes_state_clears_and_a_bootstrap_does_not_advance_it(kind, backend):
    agent = uneven(kind, net_backend=backend, learning_rate=0, gamma=0.5, gae_lambda=0)
    weights, columns = float64_weights(policy_of(agent).actor), policy_of(agent).layout.hidden_state
    blank = torch.zeros(2, (columns.stop - columns.start) // 2, dtype=torch.float64)
    hidden_states = [blank, blank]
    for _ in range(3):
        (report,) = agent.iterate(8)
        assert report["approx_kl"] < 1e-12
        buffer = collector_of(agent).buffer
        for step, env in np.ndindex(4, 2):
            row = buffer["observations"][step, env]
            assert_close(row[columns], torch.cat(list(hidden_states[env])), 1e-5)
            _, value, after = heads(weights, row[:1], hidden_states[env])
            following = heads(weights, row[:1] + 1, after)[1] * ~buffer["terminated"][step, env]
            assert_close(buffer["advantages"][step, env], 1 + 0.5 * following - value, 1e-5)
            ended = buffer["terminated"][step, env] | buffer["truncated"][step, env]
            hidden_states[env] = blank if ended else after


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [1, 4, 50])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_go_back_to_a_sequences_or_an_episodes_start_and_no_further(
    kind, length, backend
):
    agent = uneven(kind, n_steps=9, sequence_length=length, net_backend=backend)
    collect(agent)
    rollout, network = in_sequences(agent), policy_of(agent).actor
    buffer, columns = rollout.buffer, policy_of(agent).layout.hidden_state
    network.parameters += 0.05 * torch.randn_like(network.parameters)
    buffer["advantages"].normal_(), buffer["returns"].normal_()
    objective = PpoLoss(distribution=policy_of(agent).distribution, vf_coef=0.5, clip_range=0.2)
    Minibatches(0, SINGLE_PROCESS).shuffle(order := rollout.indices.clone(), network, rollout)
    assert not order.equal(rollout.indices)
    stats = network.bind_loss(objective, buffer, order)(0, 18)

    weights, found = float64_weights(network), {}
    for env, step in np.ndindex(2, 9):
        row = buffer["observations"][step, env]
        if step % length == 0 or (buffer["terminated"] | buffer["truncated"])[step - 1, env]:
            hidden_states = row[columns].double().chunk(2)
        *found[step, env], hidden_states = heads(weights, row[:1], hidden_states)
    logits, values = map(torch.stack, zip(*(found[key] for key in sorted(found)), strict=True))
    recorded = on_policy.rows_of(rollout, "actions", "log_probs", "advantages", "returns")
    loss, _ = references.ppo_loss(
        references.distribution(logits), values, *recorded, normalize_advantage=False
    )
    assert_gradients(network, loss, weights)
    measured = network.bind_loss(objective, buffer, order, differentiate=False)(0, 18)
    assert [stats[0], measured[0]] == pytest.approx([loss.item()] * 2, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_loop_that_a_gpu_takes_equals_the_fused_layer(kind):
    layer = policy_of(uneven(kind)).actor.module.actor_rnn
    given = torch.randn(6, 3, 1), torch.randn(3, 10 if kind == "lstm" else 5)
    assert_close(layer._looped(*given), layer._fused(*given), 1e-6)


@pytest.mark.parametrize("history", [{}, {"frame_stack": 2}], ids=str)
def test_predict_and_value_carry_the_state_that_training_does(history):
    agent = uneven("lstm", n_steps=12, learning_rate=0, **history)
    list(agent.iterate(24))
    buffer, state, starts = collector_of(agent).buffer, None, None
    for step, rows in enumerate(buffer["observations"]):
        seen = rows[:, policy_of(agent).layout.features][:, -1:].numpy()
        np.testing.assert_allclose(
            agent.value(seen, state, starts), buffer["values"][step], atol=1e-6
        )
        state = agent.predict(seen, state, starts)[1]
        starts = (buffer["terminated"] | buffer["truncated"])[step].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"rnn_for": "actor"},
        {"rnn_for": "critic", "n_critic_updates": 2},
        {"shared_trunk": True, "std_mode": "state_dependent"},
        {"baseline": "linear", "baseline_fit": "both", "cnn": False},
        {"batch_episodes": 3, "n_steps": None},
    ],
    ids=str,
)
def test_an_rnn_works_with_images_and_with_each_kind_of_critic(settings):
    agent = PPO(partial(Rich, IMAGE, MIXED), rnn="gru", rnn_size=4, **SMALL | settings)
    before, after = agent.state_dict(), agent.learn(48).state_dict()
    recurrent = {name.partition("_rnn")[0] for name in after if "_rnn.cell" in name}
    wanted = settings.get("rnn_for", "actor" if "baseline" in settings else "actor critic")
    assert recurrent == set(wanted.split())
    assert not any(before[name].equal(after[name]) for name in after if "weight" in name)


@pytest.mark.parametrize("member", on_policy.MEMBERS)
def test_every_on_policy_algorithm_trains_an_rnn_and_resumes_exactly(member, tmp_path):
    whole, first = (
        on_policy.make(member, rnn="lstm", rnn_size=4, sequence_length=5) for _ in range(2)
    )
    before = whole.state_dict()
    first.learn(on_policy.ROWS).save(tmp_path / "agent")
    after = whole.learn(2 * on_policy.ROWS).state_dict()
    assert same_tensors(fastrl.load(tmp_path / "agent").learn(on_policy.ROWS).state_dict(), after)
    assert not any(before[name].equal(after[name]) for name in after if "weight_hh" in name)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_fisher_product_goes_through_time(kind, backend):
    agent = uneven(kind, n_steps=3, net_backend=backend)
    rollout, network = in_sequences(agent), policy_of(agent).actor
    network.parameters += 0.3 * torch.randn_like(network.parameters)
    table, vector = rollout.buffer["observations"], torch.randn_like(network.parameters)
    network.bind_fisher(policy_of(agent).distribution, table.flatten(0, 1), rollout.indices)(vector)
    weights, logits = float64_weights(network), []
    for env, step in np.ndindex(2, 3):
        if step == 0:
            hidden_states = table[0, env, policy_of(agent).layout.hidden_state].double().chunk(2)
        own, _, hidden_states = heads(weights, table[step, env, :1], hidden_states)
        logits.append(own)
    fixed, now = (
        references.distribution(x) for x in (torch.stack(logits).detach(), torch.stack(logits))
    )
    slope = references.flat_gradient(
        torch.distributions.kl_divergence(fixed, now).mean(), weights, create_graph=True
    )
    assert_close(
        network.gradients, references.flat_gradient(slope @ vector.double(), weights), 1e-4
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastrl.SAC("Pendulum-v1", rnn="lstm"), "sac has no setting rnn, which is for ppo"),
        (lambda: uneven("lstm", actor=nn.Linear(1, 2)), r"actor failed on .* \[2, 5\]"),
        (lambda: uneven("gru").predict([0.0], np.zeros(10)), r"of shape \(1, 10\)"),
        (lambda: uneven("gru", rnn_for="critic", baseline="linear"), "linear is no network"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(FastRLError, match=message):
        call()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_released_checkpoint_resumes_mid_episode_as_that_release_did(kind, backend):
    folder = Path(__file__).parents[1] / "data/recurrent_v1"
    agent = fastrl.load(folder / f"{kind}.safetensors", net_backend=backend)
    weights = agent.learn(24).state_dict()
    assert agent.backend["net_backend"] == backend
    for name, expected in json.loads((folder / "resumed.json").read_text())[kind].items():
        assert_close(weights[name], expected, 1e-4)
