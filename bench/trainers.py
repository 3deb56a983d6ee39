"""Trains fastrl and Stable-Baselines3 (or sb3-contrib, or SBX) in turns, at the same settings."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import harness
import numpy as np

import fastrl

# The RL Zoo's settings for the lander. The rest are the defaults, which both libraries share.
ZOO_LANDER = {
    "n_steps": 1024,
    "batch_size": 64,
    "n_epochs": 4,
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "ent_coef": 0.01,
}
# Trains for one more turn, and returns the recent mean return.
Trainer = Callable[[], float]
# Seconds of training, and the recent mean return by then.
Curve = list[tuple[float, float]]


class Match(NamedTuple):
    algo: str = "PPO"
    peers: tuple[str, ...] = ("stable_baselines3",)
    n_envs: int = 16
    rollouts_a_turn: int = 1
    peer_algo: tuple[str, str] | None = None
    """The peer's class and policy, if not the algorithm's name and MlpPolicy."""
    fastrl_settings: Mapping[str, Any] = {}
    peer_settings: Mapping[str, Any] = {}
    """These two hold the settings that fastrl and the peer name differently."""
    normalized: bool = False
    """Whether to normalise observations and rewards."""
    warm_up_turns: int = 0
    """Untimed turns at the start, which keep JAX's compilation out of the figures."""


PPO_MATCH = Match()


def fastrl_turn(agent: Any, turn_steps: int) -> float:
    return deque(agent.iterate(turn_steps), 1)[0]["episode_return"]


def peer_turn(model: Any, turn_steps: int) -> float:
    model.learn(turn_steps, reset_num_timesteps=False)
    return float(np.mean([episode["r"] for episode in model.ep_info_buffer]))


def _peer_trainer(
    library: ModuleType, env: str, settings: Mapping[str, Any], match: Match, turn_steps: int
) -> Trainer:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env(env, match.n_envs)
    algo, policy = match.peer_algo or (match.algo, "MlpPolicy")
    model = getattr(library, algo)(
        policy, VecNormalize(envs) if match.normalized else envs, **settings, **match.peer_settings
    )
    return partial(peer_turn, model, turn_steps)


def _trainers(
    env: str, backend: str, settings: Mapping[str, Any], match: Match, turn_steps: int
) -> dict[str, Trainer]:
    common = {**settings, "seed": 0, "device": "cpu"}
    fastrl_only = {"n_envs": match.n_envs, "threads": 1, "preset": False, "env_backend": backend}
    if match.normalized:
        fastrl_only |= {"normalize_obs": True, "normalize_reward": True, "reward_clip": 10}
    agent = getattr(fastrl, match.algo)(env, **fastrl_only, **common, **match.fastrl_settings)
    trainers = {"fastrl": partial(fastrl_turn, agent, turn_steps)}
    for name in match.peers:
        if library := harness.peer(name):
            trainers[name] = _peer_trainer(library, env, common, match, turn_steps)
    return trainers


def take_turns(
    trainers: Mapping[str, Trainer], turns: int, learnt: float, warm_up_turns: int
) -> dict[str, Curve]:
    """Trains each in turn and returns the learning curves. Exits if any ends below `learnt`."""
    for train in [*trainers.values()] * warm_up_turns:
        train()
    curves: dict[str, Curve] = {name: [] for name in trainers}
    seconds, returns = dict.fromkeys(trainers, 0.0), {}
    for _ in range(turns):
        for name, train in trainers.items():
            started = time.perf_counter()
            returns[name] = train()
            seconds[name] += time.perf_counter() - started
            curves[name].append((seconds[name], returns[name]))
    if min(returns.values()) < learnt:
        raise SystemExit(f"not everyone learnt: the returns are {returns}")
    return curves


def race(
    env: str,
    backend: str,
    settings: Mapping[str, Any],
    turns: int,
    learnt: float,
    bar: float | None,
    match: Match = PPO_MATCH,
) -> dict[str, Curve]:
    turn_steps = match.n_envs * settings["n_steps"] * match.rollouts_a_turn
    trainers = _trainers(env, backend, settings, match, turn_steps)
    curves = take_turns(trainers, turns, learnt, match.warm_up_turns)
    seconds, returns = ({name: curve[-1][i] for name, curve in curves.items()} for i in (0, 1))
    steps = turns * turn_steps
    title = f"{match.algo}, {env} on {backend}, {match.n_envs} environments, {settings}"
    per_step = {name: total / steps for name, total in seconds.items()}
    bars = dict.fromkeys(match.peers, bar)
    harness.report(f"{title}: time per step of {steps:,}", per_step, bars)
    for name, total in seconds.items():
        print(f"  {name}: {total:.1f} s, {steps / total:,.0f} steps/s, return {returns[name]:.0f}")
    return curves
