"""`fastrl.Population` on the CPU. tests/cuda/test_population.py has the shared launches."""

import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle

import fastrl
from fastrl._experiments.population import api
from fastrl._utils.seeding import seed_sequence_words

from support.toy_envs import same_tensors

TINY = {"preset": False, "n_envs": 2, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [4]}


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr(api, "usable_cpus", lambda: count)


@pytest.mark.slow
def test_members_in_workers_equal_agents_alone_and_survive_failures_and_signals(cores, caplog):
    parent = os.getpid()

    class Fragile(gymnasium.Wrapper, EzPickle):
        """As for Box2D's environments, no copy of an agent can take its episodes along."""

        def __init__(self, fate=None):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.fate, self.steps = fate, 0

        def step(self, action):
            self.steps += 1
            if self.fate == "raise" and self.steps > 8:
                raise KeyError("a bug")
            if self.fate == "kill" and self.steps > 16:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fate == "interrupt" and self.steps == 25:
                os.kill(parent, signal.SIGINT)
            return super().step(action)

    cores(2)
    fates = [None, "raise", "interrupt", "kill"]
    vary = {
        "learning_rate": np.geomspace(1e-3, 1e-2, 4),
        "env_kwargs": [{"fate": f} for f in fates],
    }
    population = fastrl.Population(fastrl.PPO, Fragile, seeds=[7, 7, 8, 9], vary=vary, **TINY)
    alone = [
        fastrl.PPO(Fragile, seed=seed, learning_rate=vary["learning_rate"][index], **TINY)
        for index, seed in ((0, 7), (2, 8))
    ]
    first = population.learn(16)[0]
    first.predict(np.zeros(4), deterministic=False)  # Using a member must not disturb it.
    population.learn(16)
    assert list(population.errors) == [1] and "member 1 failed" in caplog.text
    assert population[0] is first and population.reports[0]["timesteps"] == 32
    for member, agent in zip(population[::2], alone, strict=True):
        assert same_tensors(member.state_dict(), agent.learn(16).learn(16).state_dict())

    first.update_settings(learning_rate=0)
    weights = first.state_dict()
    population.learn(16)
    assert first.num_timesteps == 48 and same_tensors(first.state_dict(), weights)
    assert "SIGKILL" in str(population.errors[3]) and population[3].num_timesteps == 32

    with pytest.raises(KeyboardInterrupt):
        population.learn(16)
    population.close()
    assert [agent.num_timesteps for agent in population[::2]] == [64, 64]


def test_on_one_core_each_member_gets_its_own_modules_and_environment(cores, capsys):
    cores(1)
    encoder, env = torch.nn.Linear(4, 4), gymnasium.make("CartPole-v1")
    before, settings = encoder.weight.clone(), TINY | {"n_envs": 1}
    population = fastrl.Population(fastrl.PPO, env, seeds="3-4", encoder=encoder, **settings)
    population.learn(16, progress_bar=True)
    assert "32/32 steps" in capsys.readouterr().out and encoder.weight.equal(before)
    alone = fastrl.PPO(env, seed=4, encoder=encoder, **settings).learn(16)
    assert len(population) == 2 and same_tensors(population[-1].state_dict(), alone.state_dict())
    with pytest.raises(IndexError, match="no member 2"):
        population[2]


def test_what_cannot_be_sent_to_a_worker_trains_here_and_total_failure_raises(cores, caplog):
    cores(2)
    lock = threading.Lock()
    rates = [lambda left: lock.locked() or -1, lambda left: 1 / 0]
    population = fastrl.Population(fastrl.PPO, "CartPole-v1", vary={"learning_rate": rates}, **TINY)
    assert "one after another" in caplog.text
    with pytest.raises(fastrl.FastRLError, match="function for learning_rate"):
        population.learn(16)
    assert isinstance(population.errors[1], ZeroDivisionError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs seeds"),
        ({"seeds": 10}, r"pass range\(10\)"),
        ({"seeds": []}, "seeds must be"),
        ({"seeds": [0, -1]}, "seeds must be"),
        ({"seeds": iter(int, 1)}, "up to 100,000"),
        ({"seeds": [0], "seed": 1}, "seed is given both"),
        ({"seeds": [0, 1], "vary": {"gamma": [0.9]}}, "1 value of gamma, 2 values of seed"),
        ({"vary": {"gamma": [0.9, 2]}}, "member 1: gamma must be"),
        ({"vary": {"gama": [0.9]}}, "did you mean gamma"),
        ({"vary": {"gamma": 0.9}}, "needs a list for gamma"),
        ({"vary": {"gamma": []}}, "0 values of gamma"),
        ({"vary": {"gamma": [0.9]}, "gamma": 0.5}, "gamma is given both"),
        ({"vary": {"device": ["cpu"]}}, "device cannot vary"),
        ({"vary": ["gamma"]}, "vary must be a dict"),
        ({"seeds": [0], "algorithm": "ppo"}, "a class such as fastrl.PPO"),
        ({"seeds": [0], "env": "CartPol-v1"}, "CartPole-v1"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, message):
    with pytest.raises(fastrl.FastRLError, match=message):
        fastrl.Population(**{"algorithm": fastrl.PPO, "env": "CartPole-v1"} | arguments)


def test_many_environments_are_seeded_as_numpy_seeds_each():
    seeds = np.array([0, 1, 2**32 - 1, *np.random.default_rng(0).integers(2**32, size=50)])
    wanted = [np.random.SeedSequence(int(seed)).generate_state(4, np.uint64) for seed in seeds]
    assert (seed_sequence_words(seeds.astype(np.uint32)) == wanted).all()
