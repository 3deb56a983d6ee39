"""The updates of DDPG, TD3, SAC and TQC, against their papers' written out in float64."""

import math

import pytest
import torch

from fastrl._utils.seeding import RngStream, stream_key

from support import references
from support.internals import algorithm_of, minibatch_of, settings_of, snapshot_of
from support.off_policy import make
from support.references import assert_close
from support.td_checks import normals

STEPS, RATE, TAU = 4, 0.01, 0.3
CASES = {
    "ddpg": ("ddpg", {"critic_learning_rate": 0.02, "critic_net_arch": [5, 6]}),
    "td3": ("td3", {"n_steps": 3}),
    "td3 changed": (
        "td3",
        {"policy_delay": 3, "target_policy_noise": 0.7, "target_noise_clip": 0.4, "n_critics": 3},
    ),
    "sac": ("sac", {}),
    "sac changed": (
        "sac",
        {"ent_coef": "auto_0.2", "target_entropy": 3, "target_update_interval": 2},
    ),
    "sac fixed": ("sac", {"ent_coef": 0.4, "log_std_init": -1}),
    "sac prioritised": ("sac", {"prioritized_replay": True}),
    "tqc": ("tqc", {"reward_scale": 0.2}),
    "tqc changed": (
        "tqc",
        {"n_critics": 3, "top_quantiles_to_drop_per_net": 1, "prioritized_replay": True},
    ),
}


def part(weights, *prefixes):
    return {
        n.removeprefix("twin1.").removeprefix("twin2."): w
        for n, w in weights.items()
        if n.startswith(prefixes)
    }


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("member", "settings"), CASES.values(), ids=CASES)
def test_updates_equal_the_papers(member, settings, backend):
    shape = {"learning_starts": 20, "gradient_steps": STEPS, "learning_rate": RATE, "tau": TAU}
    agent = make(member, gamma=0.9, net_backend=backend, **shape, **settings)
    s, start, batches = settings_of(agent), agent.state_dict(), []
    algorithm, batch = algorithm_of(agent), minibatch_of(agent)
    draw = algorithm._draw

    def recording(*arguments):
        draw(*arguments)
        kept = batch.critic_inputs, batch.next_observations, batch.rewards, batch.discounts
        batches.append([tensor.double() for tensor in (*kept, batch.buffer["weights"][0])])

    algorithm._draw = recording
    agent.learn(22)
    assert len(batches) == STEPS

    weights = {name: value.double().requires_grad_() for name, value in start.items()}
    targets, is_sac = references.frozen(weights), member in ("sac", "tqc")
    first = settings.get("ent_coef", "auto_1")
    log_alpha = torch.tensor(
        math.log(float(str(first).removeprefix("auto_"))), dtype=torch.float64, requires_grad=True
    )
    critics = ["critic.", "twin1.", "twin2."][: s.n_critics]
    of_actor = torch.optim.Adam(part(weights, "actor", "log_std").values(), RATE)
    of_critics = torch.optim.Adam(
        [w for c in critics for w in part(weights, c).values()],
        settings.get("critic_learning_rate", RATE),
    )
    of_alpha = torch.optim.Adam([log_alpha], RATE)

    def act(weights, observations, purpose, step):
        outputs = references.mlp_outputs(part(weights, "actor", "log_std"), observations, "relu")
        noise = normals(stream_key(0, purpose), step, 16, 1)
        return *references.squashed(outputs, noise), noise

    def q(weights, *columns):
        inputs = torch.cat(columns, 1)
        return torch.stack(
            [
                references.mlp_outputs(part(weights, c), inputs, "relu")["value"].squeeze(1)
                for c in critics
            ]
        )

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step, (inputs, following, rewards, discounts, importance) in enumerate(batches, 1):
        alpha, observations = log_alpha.detach().exp(), inputs[:, :3]
        with torch.no_grad():
            actions, log_probs, noise = act(
                weights if is_sac else targets, following, RngStream.TARGET_ACTIONS, step
            )
            if not is_sac:
                smoothing = (s.target_policy_noise * noise).clip(
                    -s.target_noise_clip, s.target_noise_clip
                )
                actions = (actions + smoothing).clip(-1, 1)
            next_values = q(targets, following, actions)
        importance = importance if s.prioritized_replay else 1
        if member == "tqc":
            pooled = torch.cat(list(next_values), 1).sort(1).values
            kept = pooled[:, : -s.n_critics * s.top_quantiles_to_drop_per_net]
            returns = rewards[:, None] + discounts[:, None] * (kept - alpha * log_probs[:, None])
            losses = sum(references.quantile_losses(z, returns) for z in q(weights, inputs))
            descend(of_critics, (importance * losses).mean() / pooled.shape[1])
        else:
            returns = rewards + discounts * (next_values.amin(0) - alpha * log_probs)
            errors = q(weights, inputs) - returns
            descend(of_critics, (importance * errors.square()).mean(1).sum() / 2)
        if is_sac or step % s.policy_delay == 0:
            actions, log_probs, _ = act(weights, observations, RngStream.ACTOR_ACTIONS, step)
            values = q(weights, observations, actions)
            if member == "tqc":
                values = values.mean((0, 2))[None]
            descend(
                of_actor, (alpha * log_probs - (values.amin(0) if is_sac else values[0])).mean()
            )
        if is_sac and isinstance(first, str):
            descend(
                of_alpha,
                -log_alpha * (log_probs.detach() + settings.get("target_entropy", -1)).mean(),
            )
        if step % (s.target_update_interval if is_sac else s.policy_delay) == 0:
            targets = {n: (1 - TAU) * targets[n] + TAU * w.detach() for n, w in weights.items()}

    stored = snapshot_of(agent).tensors
    for name, value in start.items():
        assert_close(stored[name] - value, weights[name] - value, 2e-3)
        twin = name[:6] * name.startswith("twin")
        if not is_sac or "critic" in name:
            target = stored[f"algorithm.{twin}target.{name.removeprefix(twin)}"]
            assert_close(target - value, targets[name] - value, 2e-3)
    if is_sac:
        assert stored["algorithm.temperature.log"].item() == pytest.approx(
            log_alpha.item(), abs=1e-5
        )
