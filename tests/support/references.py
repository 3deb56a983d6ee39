"""float64 references, written from the definitions. They share no code with fastrl."""

import numpy as np
import torch
from torch.distributions import Categorical, Independent, Normal, kl_divergence


def assert_close(actual, expected, tolerance, least_scale=1e-3):
    """The tolerance is relative to the largest expected entry, or to `least_scale` if larger."""
    actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
    scale = max(float(expected.abs().max()), least_scale) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def discounted_sums(terms, decay, ends):
    """Adds the terms k steps ahead for k = 0, 1, ...: forwards, where the kernel goes backwards."""
    terms, ends = np.asarray(terms, np.float64), np.asarray(ends) != 0
    sums, alive = np.zeros_like(terms), np.ones(terms.shape, bool)
    for k in range(len(terms)):
        starts = len(terms) - k
        sums[:starts] += np.where(alive[:starts], decay**k * terms[k:], 0)
        alive[:starts] &= ~ends[k:]
    return sums


def gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    rewards, values, next_values = (x.double().numpy() for x in (rewards, values, next_values))
    terminated, truncated = terminated.numpy() != 0, truncated.numpy() != 0
    errors = rewards + gamma * np.where(terminated, 0, next_values) - values
    advantages = discounted_sums(errors, gamma * gae_lambda, terminated | truncated)
    return advantages, advantages + values


def distribution(policy, log_std=None, masks=None):
    if log_std is not None:
        return Independent(Normal(policy, log_std.exp()), 1)
    return Categorical(logits=policy if masks is None else torch.where(masks, policy, -1e30))


class Product:
    """Independent categoricals over `counts` classes, and then normals."""

    def __init__(self, policy, log_std, counts, masks=None):
        sizes = [*counts, policy.shape[1] - sum(counts)]
        *logits, means = policy.split(sizes, 1)
        each = [None] * len(counts) if masks is None else masks.split(list(counts), 1)
        self.parts = [distribution(x, masks=mask) for x, mask in zip(logits, each, strict=True)]
        self.parts += [distribution(means, log_std)] if sizes[-1] else []
        self.counts = counts

    def sample(self):
        return torch.column_stack([part.sample().double() for part in self.parts])

    def log_prob(self, actions):
        actions = actions.reshape(len(actions), -1)
        entries = [*actions[:, : len(self.counts)].unbind(1), actions[:, len(self.counts) :]]
        return sum(part.log_prob(x) for part, x in zip(self.parts, entries, strict=False))

    def entropy(self):
        return sum(part.entropy() for part in self.parts)

    def divergence_from(self, other):
        return sum(map(kl_divergence, other.parts, self.parts))


def recurrent_step(weights, prefix, x, state):
    """The output and the next hidden state of an LSTM (Hochreiter 1997) or a GRU (Cho 2014)."""
    w_x, w_h, b_x, b_h = (
        weights[f"{prefix}.cell.{n}"] for n in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    size = w_h.shape[1]
    of_x, of_h = (w_x @ x + b_x).split(size), (w_h @ state[:size] + b_h).split(size)
    if len(of_x) == 3:
        reset, keep = (torch.sigmoid(of_x[i] + of_h[i]) for i in (0, 1))
        hidden = keep * state + (1 - keep) * torch.tanh(of_x[2] + reset * of_h[2])
        return hidden, hidden
    enter, keep, new, out = (a + b for a, b in zip(of_x, of_h, strict=True))
    cell = keep.sigmoid() * state[size:] + enter.sigmoid() * new.tanh()
    hidden = out.sigmoid() * cell.tanh()
    return hidden, torch.cat([hidden, cell])


def ppo_loss(
    policy,
    values,
    actions,
    old_log_probs,
    advantages,
    returns,
    *,
    clip_range=0.2,
    vf_coef=0.5,
    ent_coef=0.0,
    normalize_advantage=True,
    old_values=None,
    clip_range_vf=None,
    weights=None,
):
    """`policy` is a torch distribution, and every tensor is float64."""
    weights = torch.ones_like(advantages) if weights is None else weights

    def mean(x):
        return (weights * x).sum() / weights.sum()

    if normalize_advantage and weights.count_nonzero() > 1:
        std = np.sqrt(np.cov(advantages.numpy(), aweights=weights.numpy()))
        advantages = (advantages - mean(advantages)) / (std + 1e-8)
    ratio = (policy.log_prob(actions) - old_log_probs).exp()
    bounded = ratio.clip(1 - clip_range, 1 + clip_range)
    if clip_range_vf is not None:
        values = values.clip(old_values - clip_range_vf, old_values + clip_range_vf)
    stats = {
        "policy_loss": mean(torch.maximum(-advantages * ratio, -advantages * bounded)),
        "value_loss": mean(((returns - values) ** 2).reshape(len(values), -1).mean(1)),
        "entropy": mean(policy.entropy()),
        "approx_kl": mean(ratio - 1 - ratio.log()),
        "clip_fraction": mean((ratio - 1).abs() > clip_range),
    }
    return stats["policy_loss"] + vf_coef * stats["value_loss"] - ent_coef * stats["entropy"], stats


def mlp_outputs(weights, inputs, activation):
    """The heads of an agent's MLPs, from float64 tensors under the names of its state_dict."""
    function = {"tanh": torch.tanh, "relu": torch.relu, "elu": torch.nn.functional.elu}[activation]

    def run(part, x, *, is_head, up_to=None):
        depth = sum(name.startswith(f"{part}.") for name in weights) // 2
        for i in range(depth)[:up_to]:
            x = x @ weights[f"{part}.layers.{i}.weight"].T + weights[f"{part}.layers.{i}.bias"]
            x = x if is_head and i == depth - 1 else function(x)
        return x

    features = run("encoder", inputs, is_head=False)
    hidden = run("actor", features, is_head=True, up_to=-1)
    outputs = {
        head: run(part, x, is_head=True)
        for head, part, x in (
            ("policy", "actor", features),
            ("value", "critic", features),
            ("log_std", "log_std_head", hidden),
            ("aux_value", "aux_critic", hidden),
        )
        if f"{part}.layers.0.bias" in weights
    }
    if "log_std" in weights:
        outputs["log_std"] = weights["log_std"].expand(len(inputs), -1)
    return outputs


def policy_of(weights, inputs, activation="tanh"):
    outputs = mlp_outputs(weights, inputs.double(), activation)
    return distribution(outputs["policy"], outputs.get("log_std"))


def squashed(outputs, noise):
    """An actor's actions for these standard normals, and their log-probabilities, or zeros."""
    if "log_std" not in outputs:
        return outputs["policy"].tanh(), torch.zeros(len(noise), dtype=torch.float64)
    normal = Normal(outputs["policy"], outputs["log_std"].clip(-20, 2).exp())
    x = normal.mean + normal.stddev * noise
    # As a function of the noise, since x - mean has no digits left beside a tiny deviation.
    log_density = Normal(0.0, 1.0).log_prob(noise) - normal.stddev.log()
    return x.tanh(), (log_density + 2 * x.cosh().log()).sum(1)


def frozen(weights):
    return {name: value.detach().clone() for name, value in weights.items()}


def mean_kl(old_weights, weights, inputs, activation="tanh"):
    old, new = (policy_of(w, inputs, activation) for w in (frozen(old_weights), weights))
    return kl_divergence(old, new).mean()


def flat_gradient(loss, weights, **options):
    leaves = [value for value in weights.values() if value.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True, **options)
    return torch.cat([gradient.flatten() for gradient in gradients])


def kl_hessian_product(weights, inputs, vector, activation="tanh"):
    slope = flat_gradient(mean_kl(weights, weights, inputs, activation), weights, create_graph=True)
    return flat_gradient(slope @ vector.double(), weights)


def rollout_targets(weights, rollout, gamma, gae_lambda):
    """The advantages and returns of a rollout's samples, under an agent's tanh critic."""
    buffer = rollout.buffer
    following = torch.cat([buffer["observations"][1:], rollout.last_observations[None]])
    following.flatten(0, 1)[rollout.truncated_indices] = rollout.final_observations
    values = [
        mlp_outputs(frozen(weights), x.double(), "tanh")["value"][..., 0]
        for x in (buffer["observations"], following)
    ]
    flags = buffer["terminated"], buffer["truncated"]
    return [
        torch.from_numpy(x).flatten()
        for x in gae(buffer["rewards"], *values, *flags, gamma, gae_lambda)
    ]


def philox(counter, key):
    """Philox4x32-10 on Python integers."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def uniforms(key, step, stream, block=0):
    words = philox((step % 2**32, step >> 32, stream, block), (key % 2**32, key >> 32))
    return [((word >> 9) + 0.5) / 2**23 for word in words]


def drawn_classes(logits, key, step, first_stream=0):
    """By inverting each row's cumulative distribution."""
    rows = enumerate(logits.double().softmax(1).cumsum(1).numpy(), first_stream)
    return [np.searchsorted(totals, uniforms(key, step, stream)[0]) for stream, totals in rows]


def drawn_normals(rows, size, key, step, first_stream=0):
    """By Box and Muller's method."""

    def normal(row, i):
        first, second = uniforms(key, step, first_stream + row, i // 4)[i % 4 // 2 * 2 :][:2]
        return np.sqrt(-2 * np.log(first)) * (np.cos, np.sin)[i % 2](2 * np.pi * second)

    return torch.tensor([[normal(row, i) for i in range(size)] for row in range(rows)])


def quantile_losses(quantiles, targets):
    """The quantile Huber loss of each sample, summed over quantiles and averaged over targets."""
    count, total = quantiles.shape[1], 0
    for i in range(count):
        quantile, level = quantiles[:, i, None].expand_as(targets), (2 * i + 1) / (2 * count)
        huber = torch.nn.functional.huber_loss(quantile, targets, reduction="none")
        total = total + torch.where(targets < quantile, (1 - level) * huber, level * huber).mean(1)
    return total
