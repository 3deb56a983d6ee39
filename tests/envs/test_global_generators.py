"""Environments that draw from `random` or `np.random`, and not from a generator of their own."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv

import fastrl
from fastrl import PPO, SAC
from fastrl._envs.global_generators import GlobalGenerators

from support.on_policy import Listener
from support.rich_envs import Race
from support.toy_envs import Counter, Faulty, explode, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}


def draw():
    return random.random() + np.random.randn()


class Lottery(Counter):
    """Its reward holds a draw that it makes only `when`: "made", "reset", or at that step."""

    def __init__(self, when=1):
        super().__init__(length=100, action_space=Box(-1, 1, (1,)))
        self.when = when
        self.reward = draw() if when == "made" else 0.0

    def reset(self, **options):
        if self.when == "reset":
            self.reward = draw()
        return super().reset(**options)

    def step(self, action):
        if self.when == self.count:
            self.reward = draw()
        return super().step(action)


class LuckyRace(Race):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: draw() for agent in rewards}, *rest


class Drawing(fastrl.Callback):
    def __init__(self):
        self.drawn = []

    def on_update_end(self, run, report):
        self.drawn.append(draw())


def scramble(seed):
    random.seed(seed)
    np.random.seed(seed)


def first_return(agent):
    return list(agent.iterate(112))[-1]["episode_return"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: PPO(partial(Lottery, "made"), n_envs=2, **QUICK),
        lambda: PPO(partial(Lottery, "reset"), n_envs=1, **QUICK),
        lambda: PPO(Lottery(90), **QUICK),
        lambda: PPO(SyncVectorEnv([Lottery] * 2), **QUICK),
        lambda: SAC(Lottery(), net_arch=[8], batch_size=8),
        lambda: PPO(LuckyRace, **QUICK),
        lambda: PPO(LuckyRace, self_play=True, **QUICK),
    ],
    ids=["made", "reset", "late", "vector", "off-policy", "shared policy", "self-play"],
)
def test_one_seed_gives_one_agent_whatever_the_scripts_generators_hold(make):
    weights = []
    for users_seed in (1, 2):
        scramble(users_seed)
        weights.append(make().learn(128).state_dict())
    assert same_tensors(*weights)


def test_another_seed_gives_other_draws():
    first, second = (first_return(PPO(Lottery(), seed=seed, **QUICK)) for seed in (1, 2))
    assert first != second


@pytest.mark.slow
def test_workers_repeat_and_differ_from_each_other(monkeypatch):
    class Lean(gymnasium.Env):
        """It is defined here so that the workers need not import this file, and torch with it."""

        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.bonus = random.random()

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, self.bonus + np.random.rand(), False, False, {}

    monkeypatch.setitem(gymnasium.registry, "Lucky-v0", EnvSpec("Lucky-v0", Lean))

    def returns():
        settings = {"n_envs": 2, "env_workers": 2, "max_episode_steps": 16, **QUICK}
        agent = PPO("Lucky-v0", **settings)
        agent.learn(32, listener := Listener())
        agent.close()
        return [episode.total_reward for episode in listener.episodes]

    first = returns()
    assert first == returns() and len(set(first)) == 2


def test_a_loaded_agent_repeats_and_does_not_replay_the_draws_of_its_start(tmp_path):
    agent = PPO(Lottery, n_envs=1, **QUICK)
    at_first = first_return(agent)
    agent.save(path := tmp_path / "agent.safetensors")
    for make in (Lottery, partial(Lottery, "made")):
        first, second = (first_return(fastrl.load(path, make)) for _ in range(2))
        assert first == second != at_first


@pytest.mark.parametrize("when", ["made", "reset", 90])
def test_evaluation_follows_its_seed(when):
    agent, make = PPO(Lottery, **QUICK), partial(Lottery, when)
    first, second, other = (
        fastrl.evaluate(agent, make, episodes=4, seed=seed).returns.tolist() for seed in (5, 5, 6)
    )
    assert first == second != other and len(set(first)) == 4


def test_the_scripts_own_draws_are_as_they_would_be_without_fastrl():
    scramble(7)
    expected = [draw() for _ in range(5)]
    scramble(7)
    callback = Drawing()
    callback.drawn.append(draw())  # NumPy now holds the second normal number of a pair.
    agent = PPO(partial(Lottery, "reset"), n_envs=1, **QUICK).learn(48, callback)
    fastrl.evaluate(agent, Lottery, episodes=1)
    with pytest.raises(ZeroDivisionError):
        PPO(Faulty(explode), **QUICK).learn(16)
    assert [*callback.drawn, draw()] == expected


def test_an_environment_that_seeds_numpy_itself_gets_numpys_numbers():
    generators, drawn = GlobalGenerators(0), []
    with generators.swapped_in():
        np.random.seed(3)
    for _ in range(3):
        with generators.for_update("Toy"):
            drawn.append(np.random.randn())
    assert drawn == np.random.RandomState(3).randn(3).tolist()


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_the_script_may_have_given_numpy_another_kind_of_generator(kind):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(4))
    try:
        first, second = (first_return(PPO(Lottery(), **QUICK)) for _ in range(2))
        assert first == second and np.random.rand() == np.random.RandomState(kind(4)).rand()
    finally:
        np.random.set_bit_generator(usual)


def test_updates_without_draws_end_the_swaps_and_a_late_draw_is_reported(caplog):
    generators, users, swaps = GlobalGenerators(0), random.getstate(), 0
    for _ in range(1280):
        with generators.for_update("Toy"):
            swaps += random.getstate() != users
    assert swaps == 256 + 1024 // 64 and not caplog.messages
    for _ in range(200):
        with generators.for_update("Toy"):
            draw()
    (message,) = caplog.messages
    assert "Toy" in message and "may not repeat under its seed" in message


def test_overlapping_threads_leave_the_scripts_state_in_place():
    users, barrier = random.getstate(), Barrier(2, timeout=30)

    def run(seed):
        with GlobalGenerators(seed).swapped_in():
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [1, 2]))
    assert random.getstate() == users
