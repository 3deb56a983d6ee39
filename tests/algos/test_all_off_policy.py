"""What holds for every off-policy algorithm."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from safetensors.torch import load_file
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._config.presets import find_preset

from support.commands import untimed
from support.internals import counters_of, minibatch_of, policy_of, replay_sampler_of, snapshot_of
from support.off_policy import CONTINUOUS, DISCRETE, MEMBERS, make, replay_of, whole_state
from support.on_policy import Listener
from support.references import assert_close
from support.toy_envs import (
    Counter,
    Endless,
    Faulty,
    Spaces,
    Telling,
    in_turn,
    replacing,
    same_tensors,
)

everyone = pytest.mark.parametrize("member", MEMBERS)
continuous = pytest.mark.parametrize("member", CONTINUOUS)
RICH = {
    "normalize_obs": True,
    "normalize_reward": True,
    "frame_stack": 2,
    "reward_clip": 2,
    "gamma": "lin_0.99_0.9",
    "total_timesteps": 200,
}
each_way = pytest.mark.parametrize("options", [{}, RICH], ids=["plain", "rich"])
UNEVEN = spaces.Box(np.float32([[-3, 0], [100, 5]]), np.float32([[1, 1e-3], [300, 5]]))


def actions_for(member):
    return spaces.Discrete(3, start=4) if member in DISCRETE else spaces.Box(-1, 1, (1,))


@everyone
@each_way
def test_native_updates_equal_torch_updates(member, options):
    agents = [make(member, net_backend=backend, **options) for backend in ("native", "torch")]
    start = agents[0].state_dict()
    native, autograd = (untimed(next(agent.iterate(20))) for agent in agents)
    assert native == pytest.approx(autograd, rel=2e-3, abs=1e-5) and native["gradient_steps"]
    for name, value in start.items():
        assert_close(*(agent.state_dict()[name] - value for agent in agents), 3e-3)


@everyone
@each_way
@pytest.mark.parametrize("stop", [10, 90])
def test_resuming_is_exact_with_the_replay_buffer(member, options, stop, tmp_path, caplog):
    whole = make(member, threads=1, **options).learn(160)
    make(member, threads=1, **options).learn(stop).save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent", threads=2)
    resumed.save(tmp_path / "copy")
    assert same_tensors(load_file(tmp_path / "agent"), load_file(tmp_path / "copy"))
    resumed.learn(10).close()
    assert same_tensors(whole_state(resumed.learn(150 - stop)), whole_state(whole))
    assert not caplog.messages


@everyone
@pytest.mark.slow
def test_every_environment_backend_gives_the_same_run(member):
    ways = (
        {"env_backend": "native"},
        {"env_backend": "gymnasium"},
        {"env_workers": 2, "env_backend": "gymnasium"},
    )
    agents = [make(member, **way).learn(60) for way in ways]
    for agent in agents:
        agent.close()
        torch.testing.assert_close(agent.state_dict(), agents[0].state_dict())


@pytest.mark.parametrize("how", ["argument", "setting"])
def test_a_checkpoint_without_the_buffer_refills_it_before_learning(how, tmp_path, caplog):
    agent = make("sac", save_replay=how == "argument").learn(60)
    agent.save(tmp_path / "agent", **({"replay": False} if how == "argument" else {}))
    assert not any(name.startswith("replay.") for name in load_file(tmp_path / "agent"))
    loaded = fastrl.load(tmp_path / "agent")
    assert same_tensors(loaded.learn(12).state_dict(), agent.state_dict())
    assert not same_tensors(loaded.learn(2).state_dict(), agent.state_dict())
    (line,) = caplog.messages
    assert "no replay buffer" in line


def test_a_stored_buffer_goes_into_one_of_another_shape(tmp_path):
    agent = make("td3").learn(40)
    agent.save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent", n_envs=1, buffer_size=1000)
    assert next(loaded.iterate(1))["gradient_steps"] == 1
    assert replay_of(loaded)["actions"][:40].equal(replay_of(agent)["actions"])


def test_an_agent_whose_buffer_would_not_fit_is_refused_but_loads_and_acts(tmp_path):
    with pytest.raises(FastRLError, match=r"replay buffer of 1,000,000,000,000 transitions.* TiB"):
        make("sac", buffer_size=1e12)
    make("sac").save(tmp_path / "agent")
    assert fastrl.load(tmp_path / "agent", buffer_size=1e12).predict(np.zeros(3))[0].shape == (1,)


@everyone
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_buffer_holds_true_transitions_under_each_autoreset_mode(member, mode):
    makers = [
        partial(Counter, n, ending, action_space=actions_for(member))
        for n, ending in ((3, "truncated"), (2, "terminated"))
    ]
    env = (
        in_turn(*(m() for m in makers))
        if mode is None
        else SyncVectorEnv(makers, autoreset_mode=mode)
    )
    agent = make(member, env, max_episode_steps=None, buffer_size=14).learn(60)
    stored = replay_of(agent)
    seen = stored["observations"][:, 0]
    following = seen.roll(-1)
    following[stored["breaks"]] = stored["final_observations"][:, 0]
    assert len(seen) == 14 and (following == seen + 1).all() and (stored["rewards"] == 1).all()
    assert stored["truncated"].equal(seen == 2) and stored["terminated"][7:].equal(seen[7:] == 1)
    assert counters_of(agent).metrics()["episode_length"] == pytest.approx(2.4, abs=0.1)


@everyone
@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 5)])
@pytest.mark.slow
def test_time_limits_bootstrap_and_terminations_do_not(member, ending, value):
    settings = {"ent_coef": 0} if member in ("sac", "tqc") else {}
    settings |= {"top_quantiles_to_drop_per_net": 0} if member == "tqc" else {}
    settings |= {"target_update_interval": 1} if "dqn" in member else {}
    # The Huber loss finds the mean only of errors below 1.
    settings |= {"reward_scale": 0.1} if member == "dqn" else {}
    settings |= {"replay_ratio": 0, "n_steps": 1, "n_envs": 8} if member == "acer" else {"tau": 0.2}
    env = partial(Endless, ending, reward=2.0, action_space=actions_for(member))
    agent = make(
        member,
        env,
        gamma=0.8,
        learning_rate="lin_0.03",
        buffer_size=400,
        report_steps=1000,
        **settings,
    )
    # One step in four terminates: v = 2 + 0.8 * 0.75 * v.
    assert agent.learn(3200).value([1.0]) == pytest.approx(value, rel=0.06)


@pytest.mark.parametrize(
    ("space", "dtype", "width"),
    [
        (spaces.Box(0, 255, (2, 3), np.uint8), torch.uint8, 12),
        (spaces.Box(-9, 9, (3,), np.float16), torch.float16, 6),
        (spaces.Box(-9, 9, (3,), np.float64), torch.float32, 6),
        (spaces.Discrete(7, start=2), torch.int32, 2),
    ],
)
def test_observations_are_kept_small_and_reach_the_networks_whole(space, dtype, width):
    env = partial(Spaces, space, actions_for("sac"))
    agent, shown = make("sac", env, frame_stack=2, buffer_size=400, report_steps=2), set()
    for _ in agent.iterate(30):
        latest = replay_sampler_of(agent).latest
        pairs = torch.cat([latest["observations"][0], latest["next_observations"][0]], 1)
        shown |= {tuple(row) for row in pairs.tolist()}
    stored, batch = replay_of(agent)["observations"], minibatch_of(agent)
    assert (stored.dtype, stored.shape[1]) == (dtype, width)
    pairs = torch.cat([batch.critic_inputs[:, :-1], batch.next_observations], 1)
    assert {tuple(row) for row in pairs.tolist()} <= shown


def test_an_observation_that_its_dtype_cannot_hold_is_an_error():
    env = Counter(offset=254, action_space=actions_for("sac"))
    env.observation_space = spaces.Box(0, 255, (1,), np.uint8)
    with pytest.raises(FastRLError, match="holds 256"):
        make("sac", env, n_envs=1).learn(20)


@continuous
def test_actions_are_scaled_for_each_dimension(member):
    envs = [Counter(action_space=UNEVEN) for _ in range(2)]
    agent = make(member, in_turn(*envs), learning_starts=300, buffer_size=400).learn(340)
    taken = np.array(envs[0].actions)
    span = UNEVEN.high - UNEVEN.low
    assert (taken.min(0) <= UNEVEN.low + 0.05 * span).all() and (
        taken.max(0) >= UNEVEN.high - 0.05 * span
    ).all()
    stored = replay_of(agent)["actions"][:170].view(-1, 2, 2).numpy()
    np.testing.assert_allclose(UNEVEN.low + (stored + 1) / 2 * span, taken, rtol=1e-5, atol=1e-6)
    for deterministic in (True, False):
        assert all(
            a in UNEVEN
            for a in agent.predict(np.float32([[0], [1e4], [-1e4]]), deterministic=deterministic)[0]
        )


def explored(member, **settings):
    """What the actor's noise added to its actions: [environments, episodes, steps]."""
    env = partial(Counter, 8, action_space=actions_for(member))
    agent = make(
        member,
        env,
        n_envs=10,
        buffer_size=4000,
        report_steps=1000,
        learning_starts=0,
        learning_rate=0,
        **settings,
    )
    agent.load_state_dict({n: w * ("log_std" in n) for n, w in agent.state_dict().items()})
    return replay_of(agent.learn(4000))["actions"].view(10, -1, 8)


def test_gaussian_noise_is_independent_and_none_is_none():
    noise = explored("td3", noise_std=0.2)
    assert noise.std() == pytest.approx(0.2, rel=0.05)
    assert (
        (noise[..., 1:] * noise[..., :-1]).mean().abs()
        < 0.003
        > (noise[0] * noise[1]).mean().abs() / 2
    )
    assert not explored("td3", noise_type=None).any()
    assert explored("sac", log_std_init=-2).atanh().std() == pytest.approx(np.exp(-2), rel=0.05)


def test_ornstein_uhlenbeck_noise_builds_up_from_zero_in_each_episode():
    noise = explored("ddpg", noise_std=0.1, noise_theta=0.4, noise_dt=0.25)
    assert_close(noise.var((0, 1)), 0.1**2 * 0.25 * (0.81 ** torch.arange(8)).cumsum(0), 0.15)
    assert (noise[..., 1:] - 0.9 * noise[..., :-1]).std() == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [4, 10]),
        ({"train_freq": 2, "gradient_steps": 3}, [6, 15]),
        ({"gradient_steps": -1, "learning_starts": 0}, [20, 20]),
    ],
)
def test_how_often_it_learns(settings, steps):
    reports = list(make("td3", **settings).iterate(40))
    assert [report["gradient_steps"] for report in reports] == steps
    assert sum(report["actor_gradient_steps"] for report in reports) == sum(steps) // 2


def test_budgets_are_exact_and_callbacks_hear_of_each_episode():
    heard, envs = Listener(), (Telling(n, action_space=actions_for("sac")) for n in (5, 2))
    agent = make("sac", in_turn(*envs)).learn(total_episodes=4, callback=heard)
    assert heard.steps == [(1, 2, 2), (1, 2, 4), (0, 5, 5), (1, 2, 6)] and agent.num_timesteps == 12
    assert [report["timesteps"] for report in agent.iterate(34)] == [20, 40, 46]


class Critic(nn.Linear):
    def forward(self, features, actions):
        return super().forward(torch.cat([features, actions], 1)).squeeze(1)


@continuous
@pytest.mark.parametrize(
    "parts", [("encoder",), ("actor", "critic"), ("encoder", "actor", "critic")]
)
def test_own_modules_train_and_load(member, parts, tmp_path):
    def modules():
        encoder = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3))
        critic = Critic(4, 5 if member == "tqc" else 1)
        own = {"encoder": encoder, "actor": nn.Linear(3, 1), "critic": critic}
        return {name: own[name] for name in parts}

    agent = make(member, **modules())
    start = agent.state_dict()
    agent.learn(40).save(tmp_path / "agent")
    assert all(not value.equal(start[name]) for name, value in agent.state_dict().items())
    twins = [network.parameters[-2:] for network in policy_of(agent).critics]
    assert member == "ddpg" or not twins[0].equal(twins[1])
    loaded = fastrl.load(tmp_path / "agent", **modules())
    assert same_tensors(whole_state(loaded.learn(20)), whole_state(agent.learn(20)))


@everyone
def test_new_weights_reach_the_targets(member):
    agent = make(member).learn(20)
    agent.load_state_dict(weights := {n: w + 1 for n, w in agent.state_dict().items()})
    name = ("actor" if member == "dqn" else "critic") + ".layers.0.weight"
    target = "average" if member == "acer" else "target"
    assert snapshot_of(agent).tensors[f"algorithm.{target}.{name}"].equal(weights[name])


@pytest.mark.parametrize(
    ("member", "settings", "message"),
    [
        ("sac", {"env": "CartPole-v1"}, "needs Box actions.*ppo, a2c, ppg, trpo, npg, acer"),
        ("acer", {"env": "Pendulum-v1"}, "needs Discrete actions.*npg, ddpg, td3, sac"),
        *(
            (
                member,
                {"env": partial(Counter, action_space=spaces.Box(-bound, 1, (2,)))},
                "unbounded.*ppo",
            )
            for member in CONTINUOUS
            for bound in (np.inf, 3.4e38)
        ),
        ("ddpg", {"policy_delay": 2}, "which is for td3"),
        ("sac", {"ent_coef": "auto_0"}, "ent_coef must be"),
        ("sac", {"gradient_steps": 0}, "gradient_steps must be"),
        ("sac", {"batch_size": 1e12}, "of memory"),
        ("tqc", {"top_quantiles_to_drop_per_net": 5}, "no quantile left"),
        ("td3", {"buffer_size": 1}, "less than n_envs"),
        ("ddpg", {"noise_theta": 500}, "overshoots"),
        ("td3", {"critic": nn.Linear(3, 1)}, "called with observations and actions"),
        ("td3", {"critic": nn.ModuleList([Critic(4, 1)])}, "list of 1 modules"),
        ("td3", {"critic": nn.ModuleList([Critic(4, 1)] * 2)}, "cannot share"),
        ("acer", {"critic": nn.Linear(4, 1)}, r"must return shape \[2, 2\]"),
    ],
)
def test_what_cannot_work_is_refused(member, settings, message):
    with pytest.raises(FastRLError, match=message):
        make(member, **settings)


@everyone
def test_nan_from_the_environment_is_never_stored(member):
    env = Faulty(replacing(1, np.nan))
    env.action_space = actions_for(member)
    agent = make(member, env, n_envs=1)
    with pytest.raises(FastRLError, match="step 7: the reward holds NaN"):
        agent.learn(20)
    assert replay_of(agent.learn(20))["rewards"].isfinite().all()


@pytest.mark.parametrize(
    ("member", "env", "solved"),
    [
        *((member, "Pendulum-v1", -200) for member in CONTINUOUS),
        *((member, "CartPole-v1", 475) for member in DISCRETE),
    ],
)
@pytest.mark.slow
def test_presets_solve_their_tasks(member, env, solved, caplog):
    agent = MEMBERS[member][0](env, threads=1).learn(find_preset(member, env, {}).timesteps)
    assert fastrl.evaluate(agent, fastrl.envs.make(env, 100, "native")).mean > solved
    assert not caplog.messages


def test_a_buffer_is_saved_though_memory_could_not_hold_it_twice(tmp_path, monkeypatch, caplog):
    agent = make("sac").learn(20)
    monkeypatch.setattr("fastrl._utils.resources._ALWAYS_FITS", 0)
    monkeypatch.setattr("fastrl._utils.resources.usable_memory", lambda: 100)
    agent.save(tmp_path / "agent")
    assert len(load_file(tmp_path / "agent")["replay.rank0.rewards"]) == 20 and not caplog.messages
