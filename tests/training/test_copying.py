"""pickle, deepcopy and copy of an agent."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torch import nn

import fastrl

from support import off_policy, on_policy
from support.commands import untimed
from support.internals import env_factory_of, settings_of, snapshot_of
from support.on_policy import NORMALIZED, ROWS, SMALL
from support.rich_envs import everything
from support.setting_changes import make, train
from support.toy_envs import Counter, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


either_way = pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])


class Tagged(fastrl.PPO):
    def __init__(self, env, tag):
        self.encoder = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
        super().__init__(env, encoder=self.encoder, n_epochs=1, **SMALL)
        self.tags, self.friends = [tag], {"self": self}


@either_way
@pytest.mark.parametrize("member", ["ewma", "ppg", "trpo"])
@pytest.mark.parametrize("trained", [0, 3])
def test_a_copy_trains_on_as_the_original_does(duplicate, member, trained, caplog):
    agent = on_policy.make(member, "Pendulum-v1", ent_coef="lin_0.01", seed=3, **NORMALIZED)
    on_policy.updates(agent, trained)
    before, twin = snapshot_of(agent).tensors, duplicate(agent)
    assert type(twin) is type(agent) and twin.backend == agent.backend
    assert settings_of(twin) == settings_of(agent)
    twin.learn(2 * ROWS)
    assert same_tensors(snapshot_of(agent).tensors, before)
    assert same_tensors(snapshot_of(agent.learn(2 * ROWS)).tensors, snapshot_of(twin).tensors)
    assert not caplog.messages


@either_way
@pytest.mark.parametrize("member", ["sac", "tqc", "qrdqn", "acer"])
def test_a_copy_has_the_replay_buffer_that_a_checkpoint_leaves_out(duplicate, member, caplog):
    agent = off_policy.make(member, save_replay=False).learn(80)
    twin = duplicate(duplicate(agent)).learn(40)
    assert same_tensors(off_policy.whole_state(agent.learn(40)), off_policy.whole_state(twin))
    assert not caplog.messages


@either_way
@pytest.mark.parametrize("member", [*on_policy.MEMBERS, *off_policy.MEMBERS])
@pytest.mark.parametrize("env_backend", ["native", "gymnasium"])
def test_every_algorithms_copy_goes_on_with_its_episodes(duplicate, member, env_backend, caplog):
    settings = {"env_backend": env_backend, "frame_stack": 2, "normalize_reward": True}
    agent = train(make(member, **settings))
    twin = train(duplicate(agent))
    assert same_tensors(snapshot_of(train(agent)).tensors, snapshot_of(twin).tensors)
    assert not caplog.messages


class Dice(Counter):
    """It draws from NumPy's global generator, even as it is made."""

    def __init__(self):
        super().__init__(length=np.random.randint(5, 9))

    def observe(self):
        return np.random.random(1).astype(np.float32)


def _pendulums():
    return gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=5)


@either_way
@pytest.mark.parametrize("trained", [0, 24])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: Dice, {}),
        (lambda: everything, {"central_critic": True, "rnn": "gru", "rnn_size": 4}),
        (lambda: "Pendulum-v1", {"env_wrapper": gymnasium.wrappers.NormalizeObservation}),
        (lambda: gymnasium.make("Pendulum-v1"), {"max_episode_steps": 7}),
        (_pendulums, {}),
    ],
)
def test_a_copy_has_its_own_python_environments(duplicate, trained, env, settings, caplog):
    agent = fastrl.PPO(env(), preset=False, n_steps=3, batch_size=3, n_epochs=1, **settings)
    if trained:
        agent.learn(trained)
    twin = duplicate(duplicate(agent))
    reports = [[untimed(report) for report in one.iterate(48)] for one in (twin, agent)]
    assert reports[0] == reports[1] and same_tensors(twin.state_dict(), agent.state_dict())
    assert "restart" not in caplog.text


class Rebuilt(Counter, gymnasium.utils.EzPickle):
    def __init__(self):
        Counter.__init__(self)
        gymnasium.utils.EzPickle.__init__(self)


def _with(name, value):
    return setattr(env := Counter(), name, value) or env


class Handle:
    def __del__(self):
        pass


@either_way
@pytest.mark.parametrize(
    "env", [Rebuilt, lambda: _with("lock", threading.Lock()), lambda: _with("handle", Handle())]
)
def test_episodes_that_cannot_be_copied_restart_with_a_warning(duplicate, env, caplog):
    duplicate(on_policy.make("a2c", env).learn(ROWS)).learn(ROWS)
    assert caplog.messages == ["the environments' state was not kept, so episodes restart"]


@either_way
@pytest.mark.parametrize("tag", ["plain", lambda: "needs cloudpickle"])
def test_a_subclass_keeps_its_attributes_and_gets_its_own_modules(duplicate, tag):
    agent = Tagged("CartPole-v1", tag).learn(ROWS)
    twin = duplicate(agent)
    assert type(twin) is Tagged and twin.friends["self"] is twin and len(twin.tags) == 1
    start = agent.encoder[0].weight.clone()
    twin.learn(ROWS)
    assert agent.encoder[0].weight.equal(start) and not twin.encoder[0].weight.equal(start)
    assert same_tensors(agent.learn(ROWS).state_dict(), twin.state_dict())


@either_way
def test_functions_and_keyword_arguments_survive(duplicate, caplog):
    scale = 0.01
    agent = on_policy.make("ppo", lambda: Counter(reward=7), learning_rate=lambda x: scale * x)
    (report,) = duplicate(agent).iterate(ROWS)
    assert (report["learning_rate"], report["episode_return"]) == (0.01, 21)
    agent = on_policy.make("ppo", "Pendulum-v1", env_kwargs={"g": np.float32(3)})
    assert type(settings_of(duplicate(agent)).env_kwargs["g"]) is np.float32
    assert not caplog.messages


@either_way
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_environment_object_is_copied_even_if_it_holds_the_agent(duplicate, is_loaded, tmp_path):
    env = Counter()
    agent = fastrl.PPO(env, n_steps=8, batch_size=8)
    if is_loaded:
        agent.save(tmp_path / "agent")
        agent = fastrl.load(tmp_path / "agent", env)
    env.opponent = agent
    twin = duplicate(agent).learn(8)
    copied_env = env_factory_of(twin).instance
    assert copied_env is not env and copied_env.opponent is twin


@either_way
def test_an_environment_that_cannot_be_copied_is_left_out_with_a_warning(duplicate, caplog):
    env = Counter()
    env.lock = threading.Lock()
    agent = fastrl.PPO(env, n_steps=8, batch_size=8).learn(8)
    twin = duplicate(agent)
    assert "environment cannot be copied" in caplog.text
    assert twin.value(np.ones(1)) == agent.value(np.ones(1))
    with pytest.raises(fastrl.FastRLError, match="pass env="):
        twin.learn(8)


@either_way
def test_copying_never_closes_the_originals_pipe(duplicate, caplog):
    env = Counter()
    env.pipe, other_end = multiprocessing.Pipe()
    duplicate(fastrl.PPO(env, n_steps=8, batch_size=8))
    assert "holds a pipe" in caplog.text
    env.pipe.send("still open")
    assert other_end.recv() == "still open"


class Remembering(nn.Linear):
    def forward(self, inputs):
        self.features = super().forward(inputs)
        return self.features


@either_way
def test_a_module_may_keep_its_activations(duplicate):
    agent = on_policy.make("a2c", encoder=Remembering(4, 3)).learn(ROWS)
    twin = duplicate(agent).learn(ROWS)
    assert same_tensors(twin.state_dict(), agent.learn(ROWS).state_dict())


def test_a_pickle_acts_where_its_environment_is_not_registered(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, "Mine-v0", EnvSpec("Mine-v0", Counter))
        agent = fastrl.PPO("Mine-v0")
        pickled = pickle.dumps(agent)
    twin = pickle.loads(pickled)
    assert twin.value(np.ones(1)) == agent.value(np.ones(1))
    with pytest.raises(fastrl.FastRLError, match="Mine-v0 is not registered"):
        twin.learn(1)


def test_copying_leaves_the_users_random_numbers_alone():
    agent = on_policy.make("ppo", rnn="gru")
    state = torch.get_rng_state()
    through_pickle(copy.deepcopy(agent))
    assert torch.get_rng_state().equal(state)


def test_a_pickle_does_not_repeat_the_flat_buffer_for_each_parameter():
    encoder = nn.Sequential(nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(20)))
    agent = on_policy.make("ppo", encoder=encoder)
    weights = sum(tensor.nbytes for tensor in agent.state_dict().values())
    # The module, the stored weights, and Adam's two moments.
    assert len(pickle.dumps(agent)) < 5 * weights


def test_a_shallow_copy_shares_the_training():
    agent = on_policy.make("ppo")
    assert copy.copy(agent).learn(ROWS).num_timesteps == agent.num_timesteps == ROWS


@pytest.mark.slow
def test_a_pickle_trains_on_in_another_process():
    agent = on_policy.make("ppo", learning_rate=lambda left: 0.01 * left).learn(ROWS)
    script = (
        "import pickle, sys; agent = pickle.load(sys.stdin.buffer);"
        f" pickle.dump(agent.learn({ROWS}), sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input=pickle.dumps(agent), capture_output=True, check=True)
    assert same_tensors(pickle.loads(done.stdout).state_dict(), agent.learn(ROWS).state_dict())
