"""What holds for every on-policy algorithm."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._config.presets import find_preset

from support.commands import untimed
from support.internals import policy_of, snapshot_of
from support.on_policy import ENVS, MEMBERS, NORMALIZED, ROWS, make, updates
from support.references import assert_close
from support.rich_envs import Rich
from support.toy_envs import Counter, Endless, Spaces, same_tensors

OPTIONS = {
    "plain": {},
    "rich": {
        **NORMALIZED,
        "baseline_fit": "both",
        "std_mode": "state_dependent",
        "bounds_loss_coef": 1,
        "ent_coef": 0.01,
    },
    "gsde": {"use_sde": True, "sde_sample_freq": 5, "ent_coef": 0.01, "log_std_init": -1},
    "episodes": {
        "baseline": "linear",
        "batch_episodes": 6,
        "std_mode": "fixed",
        "normalize_obs": True,
        "warmup_episodes": 2,
    },
}
everyone = pytest.mark.parametrize("member", MEMBERS)
each_way = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@everyone
@each_way
@pytest.mark.parametrize("env", ENVS)
def test_native_updates_equal_torch_updates(member, options, env):
    if options.get("use_sde"):
        env = {"CartPole-v1": "LunarLanderContinuous-v3"}.get(env, env)
    if member == "ppg":  # At the cloning KL's minimum, larger Adam steps blow rounding up.
        options = options | {"aux_learning_rate": 3e-5}
    agents = [make(member, env, net_backend=backend, **options) for backend in ("native", "torch")]
    start = agents[0].state_dict()
    reports = [updates(agent, 2 if member == "ppg" else 1)[-1] for agent in agents]
    assert untimed(reports[0]) == pytest.approx(untimed(reports[1]), rel=3e-3, abs=2e-5)
    native, autograd = (agent.state_dict() for agent in agents)
    for name, value in start.items():
        assert_close(native[name] - value, autograd[name] - value, 3e-3)
    assert not native["actor.layers.0.weight"].equal(start["actor.layers.0.weight"])


@everyone
@each_way
def test_resuming_is_exact_on_any_thread_count(member, options, tmp_path, caplog):
    whole = make(member, "Pendulum-v1", threads=1, **options)
    updates(whole, 3)
    whole.save(tmp_path / "agent")
    caplog.clear()
    resumed = fastrl.load(tmp_path / "agent", threads=2)
    assert type(resumed) is type(whole)
    assert [*map(untimed, updates(resumed, 3))] == [*map(untimed, updates(whole, 3))]
    assert same_tensors(snapshot_of(resumed).tensors, snapshot_of(whole).tensors)
    assert not caplog.messages


@everyone
@pytest.mark.parametrize("baseline", ["mlp", "linear"])
def test_degenerate_batches_leave_finite_weights(member, baseline):
    """One row, no reward, a single action, and rows that only reset."""
    for env, shape in (
        (lambda: Counter(reward=0), {"n_envs": 1, "n_steps": 1}),
        (lambda: Counter(action_space=spaces.Discrete(1)), {"n_envs": 3, "n_steps": 7}),
        (
            SyncVectorEnv([lambda: Counter(1)]),
            {"n_envs": 1, "n_steps": 3, "max_episode_steps": None},
        ),
    ):
        agent = make(member, env, baseline=baseline, **shape, **NORMALIZED)
        updates(agent, 4)
        assert all(tensor.isfinite().all() for tensor in agent.state_dict().values())


@pytest.mark.parametrize("member", ["a2c", "ppg", "trpo"])
@pytest.mark.slow
def test_a_time_limited_task_learns_one_over_one_minus_gamma(member):
    agent = make(
        member, lambda: Endless(reward=2.0), gamma=0.8, learning_rate="lin_0.1", net_arch=[2]
    )
    assert agent.learn(ROWS * 150).value(np.ones(1)) == pytest.approx(10, rel=0.02)


@everyone
def test_own_modules_and_odd_spaces_train_and_load(member, tmp_path):
    def modules():
        encoder = nn.Sequential(nn.Flatten(), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(0.1))
        return {"encoder": encoder, "actor": nn.Linear(5, 4)}

    actions = spaces.Box(np.float32([[-np.inf, 0], [1, -3]]), np.float32([[np.inf, 1], [9, 3]]))
    env, own = lambda: Spaces(spaces.Box(-1, 1, (2, 3)), actions), modules()
    agent = make(member, env, std_mode="state_dependent", bounds_loss_coef=1, **own)
    start = agent.state_dict()
    agent.learn(3 * ROWS).save(tmp_path / "agent")
    assert not start["encoder.1.weight"].equal(own["encoder"][1].weight)
    loaded, observation = fastrl.load(tmp_path / "agent", env, **modules()), np.ones((2, 3))
    assert (loaded.predict(observation)[0] == agent.predict(observation)[0]).all()
    assert loaded.learn(ROWS).num_timesteps == 4 * ROWS


@everyone
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_kind_of_spread_does_what_it_says(member, backend):
    def spreads(mode):
        agent = make(member, "Pendulum-v1", std_mode=mode, log_std_init=-0.5, net_backend=backend)
        report = updates(agent, 2)[-1]
        found = policy_of(agent).actor.forward(torch.randn(50, 3), ["log_std"])["log_std"]
        assert report["std"] == pytest.approx(found.mean().exp().item(), rel=0.1)
        return found.unique().tolist()

    assert spreads("fixed") == [-0.5] != spreads("learned")
    assert (len(spreads("learned")), len(spreads("state_dependent"))) == (1, 50)


@pytest.mark.parametrize("member", ["ppo", "a2c", "trpo"])
def test_the_bounds_penalty_brings_means_back(member):
    def mean_after(coefficient):
        env = lambda: Counter(reward=0, action_space=spaces.Box(0, 4, (1,)))  # noqa: E731
        agent = make(
            member, env, bounds_loss_coef=coefficient, learning_rate=0.05, normalize_advantage=False
        )
        agent.load_state_dict(
            {n: 0 * w for n, w in agent.state_dict().items()}
            | {"actor.layers.1.bias": torch.tensor([5.0])}
        )
        report = updates(agent, 20)[0]
        assert report.get("bounds_loss", 0) == pytest.approx(0.16 * coefficient, abs=0.08)
        return agent.state_dict()["actor.layers.1.bias"].item()

    assert mean_after(0) == 5 and 2 < mean_after(1) < 4.25


@pytest.mark.parametrize(
    ("member", "settings", "message"),
    [
        ("trpo", {"clip_range": 0.1}, "trpo has no setting clip_range, which is for ppo, ppg"),
        ("npg", {"line_search_max_iter": 3}, "which is for trpo"),
        ("a2c", {"n_epochs": 2}, "a2c has no setting n_epochs"),
        ("trpo", {"cg_dampin": 1}, "did you mean cg_damping"),
        ("trpo", {"target_kl": None}, "target_kl must be"),
        ("trpo", {"shared_trunk": True}, "turn shared_trunk off"),
        ("ppo", {"shared_trunk": True, "baseline": "linear"}, "turn shared_trunk off"),
        ("ppo", {"baseline": "linear", "critic": nn.Linear(4, 1)}, "cannot go with critic="),
        ("ppo", {"baseline_fit": "both", "clip_range_vf": 1}, "cannot go with baseline_fit"),
        ("kl_penalty", {"kl_penalty_init": 50}, "must lie from kl_penalty_min"),
        ("ppg", {"actor": nn.Linear(4, 2)}, "auxiliary head"),
        ("ppg", {"net_arch": []}, "auxiliary head"),
        ("ppg", {"n_policy_updates": 1e12}, "what the algorithm keeps.* of memory"),
        (
            "npg",
            {
                "baseline": "linear",
                "frame_stack": 1000,
                "env": lambda: Spaces(spaces.Box(0, 1, (999,)), spaces.Discrete(2)),
            },
            "baseline linear.* of memory",
        ),
    ],
)
def test_what_cannot_work_is_refused(member, settings, message):
    with pytest.raises(FastRLError, match=message):
        make(member, **settings)


@pytest.mark.parametrize(
    ("member", "settings"),
    [
        ("ppo", {"ewma_decay": 0.5}),
        ("ewma", {"kl_penalty_hinge": 1}),
        ("kl_penalty", {"clip_range": 0.3}),
        ("a2c", {"rms_prop_eps": 1, "use_rms_prop": False}),
        ("a2c", {"vf_coef": 1, "baseline": "linear"}),
        ("trpo", {"std_mode": "fixed"}),
        ("trpo", {"warmup_episodes": 3}),
    ],
)
def test_a_setting_without_effect_is_announced(member, settings, caplog):
    make(member, **settings)
    (line,) = caplog.messages
    assert line.startswith(f"{next(iter(settings))} has no effect")


@pytest.mark.parametrize(
    ("member", "env", "solved"),
    [
        *((member, "CartPole-v1", 475) for member in MEMBERS if member != "ppo"),
        *((member, "Pendulum-v1", -200) for member in ("trpo", "npg")),
    ],
)
@pytest.mark.slow
def test_presets_solve_their_tasks(member, env, solved, caplog):
    kind, own = MEMBERS[member]
    given = {"variant": own["variant"]} if "variant" in own else {}
    agent = kind(env, **given).learn(find_preset(kind.__name__.lower(), env, given).timesteps)
    assert fastrl.evaluate(agent, fastrl.envs.make(env, 100, "native")).mean > solved
    assert all("skipped" in line for line in caplog.messages)


@pytest.mark.parametrize(("member", "settings"), [("ppg", {}), ("ppo", {"baseline_fit": "both"})])
def test_stored_rollouts_of_vector_rewards_load(member, settings, tmp_path):
    agent = make(member, partial(Rich, rewards=3), **settings).learn(ROWS)
    agent.save(tmp_path / "agent")
    stored, loaded = (
        snapshot_of(agent).tensors,
        snapshot_of(fastrl.load(tmp_path / "agent")).tensors,
    )
    assert any(name.endswith(".0.returns") for name in stored)
    assert same_tensors(loaded, stored)
