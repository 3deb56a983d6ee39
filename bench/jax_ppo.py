"""PPO and CartPole in JAX, with a whole turn of training in one jitted call.

It does the same work as fastrl, except for two shortcuts that are usual in JAX: a time limit ends
an episode without bootstrapping, and matrix products keep JAX's default precision, which is TF32 on
a recent GPU.
"""

import math
import os
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gpu_race import Contender, Turn
from jax import Array, lax, random

Layers = list[tuple[Array, Array]]
# Gymnasium's CartPole-v1. LENGTH is half of the pole's.
GRAVITY, FORCE, POLE_MASS, TOTAL_MASS, LENGTH, DT = 9.8, 10.0, 0.1, 1.1, 0.5, 0.02
MAX_POSITION, MAX_ANGLE, MAX_STEPS = 2.4, math.radians(12), 500


class Networks(NamedTuple):
    actor: Layers
    critic: Layers


class TrainState(NamedTuple):
    networks: Networks
    optimizer_state: optax.OptState


class Carts(NamedTuple):
    states: Array
    ages: Array


class Batch(NamedTuple):
    observations: Array
    actions: Array
    log_probs: Array
    advantages: Array
    returns: Array


def initial_states(key: Array, count: int) -> Array:
    return random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)


def step_carts(carts: Carts, actions: Array, key: Array) -> tuple[Carts, Array]:
    """Also returns the length of each episode that ends here, and 0 for the others."""
    _, velocity, angle, spin = carts.states.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (FORCE * (2 * actions - 1) + POLE_MASS * LENGTH * spin**2 * sin) / TOTAL_MASS
    angular = (GRAVITY * sin - cos * push) / (LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
    linear = push - POLE_MASS * LENGTH * angular * cos / TOTAL_MASS
    states, ages = (
        carts.states + DT * jnp.stack([velocity, linear, spin, angular], 1),
        carts.ages + 1,
    )
    fell = (abs(states[:, 0]) > MAX_POSITION) | (abs(states[:, 2]) > MAX_ANGLE)
    ended = fell | (ages == MAX_STEPS)
    states = jnp.where(ended[:, None], initial_states(key, len(states)), states)
    return Carts(states, ages * ~ended), ages * ended


def initial_layers(key: Array, sizes: tuple[int, ...], head_gain: float) -> Layers:
    gains = [math.sqrt(2)] * (len(sizes) - 2) + [head_gain]
    return [
        (jax.nn.initializers.orthogonal(gain)(layer_key, shape), jnp.zeros(shape[1]))
        for layer_key, shape, gain in zip(
            random.split(key, len(gains)), pairwise(sizes), gains, strict=True
        )
    ]


def forward(layers: Layers, x: Array) -> Array:
    *hidden, (head_weight, head_bias) = layers
    for weight, bias in hidden:
        x = jnp.tanh(x @ weight + bias)
    return x @ head_weight + head_bias


def of_actions(log_probs: Array, actions: Array) -> Array:
    """There are only two actions, and a select avoids a scatter in the backward pass."""
    return jnp.where(actions == 1, log_probs[:, 1], log_probs[:, 0])


class Ppo:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` uses fastrl's names for the hyperparameters."""
        self.settings = s = SimpleNamespace(**settings)
        self.optimizer = optax.chain(
            optax.clip_by_global_norm(s.max_grad_norm), optax.adam(s.learning_rate, eps=1e-5)
        )

    def initial(self, key: Array) -> tuple[TrainState, Carts]:
        s, keys = self.settings, random.split(key, 3)
        networks = Networks(
            initial_layers(keys[0], (4, *s.net_arch, 2), 0.01),
            initial_layers(keys[1], (4, *s.net_arch, 1), 1.0),
        )
        carts = Carts(initial_states(keys[2], s.n_envs), jnp.zeros(s.n_envs, jnp.int32))
        return TrainState(networks, self.optimizer.init(networks)), carts

    def collect(self, networks: Networks, carts: Carts, key: Array) -> tuple[Carts, Batch, Array]:
        def step(carts: Carts, keys: Array) -> tuple[Carts, tuple[Array, ...]]:
            log_probs = jax.nn.log_softmax(forward(networks.actor, carts.states))
            actions = random.categorical(keys[0], log_probs)
            after, lengths = step_carts(carts, actions, keys[1])
            return after, (carts.states, actions, of_actions(log_probs, actions), lengths)

        keys = random.split(key, (self.settings.n_steps, 2))
        carts, (observations, actions, log_probs, lengths) = lax.scan(step, carts, keys)
        # One pass of the critic over the whole rollout takes fewer launches than one in each step.
        visited = jnp.concatenate([observations, carts.states[None]])
        values = forward(networks.critic, visited)[..., 0]
        advantages = self.gae(values, lengths > 0)
        columns = observations, actions, log_probs, advantages, advantages + values[:-1]
        return carts, Batch(*(lax.collapse(column, 0, 2) for column in columns)), lengths

    def gae(self, values: Array, ended: Array) -> Array:
        def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            delta, discount = row
            advantage = delta + discount * self.settings.gae_lambda * later
            return advantage, advantage

        discounts = self.settings.gamma * ~ended
        deltas = 1 + discounts * values[1:] - values[:-1]  # Every step's reward is 1.
        last = jnp.zeros_like(values[0])
        return lax.scan(step, last, (deltas, discounts), reverse=True, unroll=16)[1]

    def loss(self, networks: Networks, batch: Batch) -> Array:
        s = self.settings
        log_probs = jax.nn.log_softmax(forward(networks.actor, batch.observations))
        ratios = jnp.exp(of_actions(log_probs, batch.actions) - batch.log_probs)
        clipped = ratios.clip(1 - s.clip_range, 1 + s.clip_range)
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        surrogate = jnp.minimum(ratios * advantages, clipped * advantages).mean()
        errors = forward(networks.critic, batch.observations)[:, 0] - batch.returns
        entropy = -(jnp.exp(log_probs) * log_probs).sum(1).mean()
        return -surrogate + s.vf_coef * jnp.square(errors).mean() - s.ent_coef * entropy

    def sgd_step(self, train_state: TrainState, minibatch: Batch) -> tuple[TrainState, None]:
        gradients = jax.grad(self.loss)(train_state.networks, minibatch)
        changes, optimizer_state = self.optimizer.update(gradients, train_state.optimizer_state)
        return TrainState(optax.apply_updates(train_state.networks, changes), optimizer_state), None

    def epoch(self, batch: Batch, train_state: TrainState, key: Array) -> tuple[TrainState, None]:
        order = random.permutation(key, len(batch.actions)).reshape(-1, self.settings.batch_size)
        return lax.scan(self.sgd_step, train_state, Batch(*(column[order] for column in batch)))

    def update(
        self, state: tuple[TrainState, Carts], key: Array
    ) -> tuple[tuple[TrainState, Carts], tuple[Array, Array]]:
        """Also returns the total length of the episodes that ended, and their number."""
        (train_state, carts), keys = state, random.split(key, 1 + self.settings.n_epochs)
        carts, batch, lengths = self.collect(train_state.networks, carts, keys[0])
        train_state, _ = lax.scan(partial(self.epoch, batch), train_state, keys[1:])
        return (train_state, carts), (lengths.sum(), jnp.count_nonzero(lengths))


def contender(settings: Mapping[str, Any], updates: int, device: str) -> Contender | None:
    """Each turn runs `updates` updates. Returns None if JAX cannot use the device."""
    # JAX would otherwise reserve most of the GPU's memory, which torch needs too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        jax.config.update("jax_default_device", jax.devices(device)[0])
    except RuntimeError as error:
        print(f"skipped: JAX has no {device} device ({error})")
        return None
    print(f"\nJAX {jax.__version__}, with its default precision")
    ppo = Ppo(settings)

    @jax.jit
    def train(state: tuple[TrainState, Carts], key: Array) -> tuple[Any, Array, Array, Array]:
        def steps_taken(state: tuple[TrainState, Carts]) -> Array:
            return optax.tree_utils.tree_get(state[0].optimizer_state, "count")

        keys = random.split(key, 1 + updates)
        after, (lengths, episodes) = lax.scan(ppo.update, state, keys[1:])
        score = lengths.sum() / episodes.sum()
        return after, keys[0], score, steps_taken(after) - steps_taken(state)

    state, key = ppo.initial(random.key(0)), random.key(1)

    def turn() -> Turn:
        nonlocal state, key
        state, key, score, gradient_steps = jax.block_until_ready(train(state, key))
        return Turn(float(score), int(gradient_steps))

    return turn
