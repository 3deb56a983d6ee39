import numpy as np
import pytest
import torch

import fastrl
from fastrl import PPO, FastRLError
from fastrl._config.presets import find_preset

from support import references
from support.internals import collect
from support.on_policy import NORMALIZED
from support.references import assert_close
from support.toy_envs import Counter, Endless, in_turn, same_tensors

SMALL = {"preset": False, "n_envs": 4, "n_steps": 32, "batch_size": 48, "n_epochs": 2}
APART = {"critic_learning_rate": 1e-3, "n_critic_updates": 3}


def changes(env, steps=128, **settings):
    agent = PPO(env, **{**SMALL, **settings})
    before = agent.state_dict()
    reports = list(agent.iterate(steps))
    return {name: value - before[name] for name, value in agent.state_dict().items()}, reports


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shared_trunk": True, "activation": "elu", "ent_coef": 0.01, "weight_decay": 0.1},
        {**APART, **NORMALIZED, "clip_range_vf": 0.2, "net_arch": [17], "critic_net_arch": [9, 5]},
    ],
)
def test_a_native_update_equals_a_torch_update(env, settings):
    (native, [report]), (autograd, [other]) = (
        changes(env, net_backend=backend, **settings) for backend in ("native", "torch")
    )
    assert native.keys() == autograd.keys()
    for name in native:
        assert native[name].abs().max() > 0
        assert_close(native[name], autograd[name], 2e-3)
    for name in ("loss", "policy_loss", "value_loss", "entropy", "grad_norm", "explained_variance"):
        assert report[name] == pytest.approx(other[name], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("value_target", ["gae", "reward_to_go"])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_update_equals_ppo_written_out_in_float64(env, value_target, recompute):
    settings = {
        **SMALL,
        "batch_size": None,
        "n_epochs": 4,
        "max_episode_steps": 11,
        "ent_coef": 0.02,
    }
    settings |= {
        "learning_rate": 3e-3,
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "value_target": value_target,
        "recompute_advantage": recompute,
    }
    agent = PPO(env, **settings)
    start = agent.state_dict()
    weights = {name: value.double().requires_grad_() for name, value in start.items()}
    rollout = collect(PPO(env, **settings))
    buffer = rollout.buffer

    def network(observations):
        outputs = references.mlp_outputs(weights, observations.double().flatten(0, -2), "tanh")
        return references.distribution(outputs["policy"], outputs.get("log_std")), outputs["value"][
            :, 0
        ]

    actions = buffer["actions"].flatten(0, 1)
    following = torch.cat([buffer["observations"][1:], rollout.last_observations[None]])
    following.flatten(0, 1)[rollout.truncated_indices] = rollout.final_observations
    old_log_probs = network(buffer["observations"])[0].log_prob(actions).detach()

    @torch.no_grad()
    def estimate():
        values, next_values = (
            network(x)[1].view(32, 4) for x in (buffer["observations"], following)
        )
        steps = [buffer["rewards"], values, next_values, buffer["terminated"], buffer["truncated"]]
        advantages, returns = references.gae(*steps, 0.9, 0.8)
        if value_target == "reward_to_go":
            ends = (buffer["terminated"] | buffer["truncated"]).numpy()
            ends[-1] = True
            bootstraps = 0.9 * next_values.numpy() * (ends & ~buffer["terminated"].numpy())
            returns = references.discounted_sums(buffer["rewards"].numpy() + bootstraps, 0.9, ends)
        return [torch.from_numpy(array).flatten() for array in (advantages, returns)]

    optimizer = torch.optim.Adam(weights.values(), 3e-3, eps=1e-5)
    for epoch in range(4):
        if epoch == 0 or recompute:
            targets = estimate()
        optimizer.zero_grad()
        outputs = network(buffer["observations"])
        references.ppo_loss(*outputs, actions, old_log_probs, *targets, ent_coef=0.02)[0].backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()

    for name, value in agent.learn(128).state_dict().items():
        assert_close(value - start[name], weights[name] - start[name], 2e-3)


@pytest.mark.parametrize("variant", ["clip", "kl_penalty", "ewma"])
def test_recomputing_from_an_unchanged_critic_changes_nothing(variant):
    settings = {
        "normalize_reward": True,
        "batch_size": None,
        "n_epochs": 3,
        "vf_coef": 0,
        "variant": variant,
    }
    (once, _), (again, _) = (
        changes("Pendulum-v1", 256, recompute_advantage=on, **settings) for on in (False, True)
    )
    assert same_tensors(once, again)


def test_recomputed_returns_are_normalized_once():
    settings = {**NORMALIZED, "n_epochs": 3, "learning_rate": 0}
    weights, [report] = changes("Pendulum-v1", recompute_advantage=True, **settings)
    assert report["value_loss"] < 3
    assert same_tensors(weights, changes("Pendulum-v1", **settings)[0])


def test_the_kl_limit_also_ends_an_update_that_recomputes():
    settings = {"batch_size": None, "n_epochs": 9, "target_kl": 1e-9}
    _, [report] = changes("Pendulum-v1", recompute_advantage=True, **settings)
    assert report["gradient_steps"] == 1


def test_recomputing_needs_the_critic_to_learn_with_the_actor():
    with pytest.raises(FastRLError, match="turn recompute_advantage off"):
        PPO("CartPole-v1", recompute_advantage=True, **APART)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"net_backend": "torch", "batch_size": None, "n_epochs": 2},
        {"value_target": "reward_to_go", **APART},
        {"normalize_reward": True},
        {"normalize_value": True},
        NORMALIZED,
    ],
)
@pytest.mark.slow
def test_a_time_limited_task_learns_one_over_one_minus_gamma(settings):
    options = {**SMALL, "gamma": 0.8, "net_arch": [], "learning_rate": "lin_0.1", "n_epochs": 4}
    options |= {**settings, "critic_learning_rate": "lin_0.1"}
    agent = PPO(lambda: Endless(reward=2.0), **options).learn(128 * 120)
    assert agent.value(np.ones(1)) == pytest.approx(2 / (1 - 0.8), rel=0.02)


def test_the_same_task_ended_by_termination_learns_less():
    options = {**SMALL, "gamma": 0.8, "gae_lambda": 1, "net_arch": [], "learning_rate": "lin_0.05"}
    agent = PPO(lambda: Endless("terminated"), **options).learn(128 * 100)
    assert agent.value(np.ones(1)) == pytest.approx(np.cumsum(0.8 ** np.arange(4)).mean(), rel=0.02)


@pytest.mark.parametrize(
    ("env", "solved"),
    [
        ("CartPole-v1", 475),
        ("Pendulum-v1", -220),
        ("Acrobot-v1", -100),
        ("MountainCar-v0", -120),
        ("MountainCarContinuous-v0", 90),
    ],
)
@pytest.mark.slow
def test_presets_solve_their_tasks(env, solved):
    agent = PPO(env).learn(find_preset("ppo", env, {}).timesteps)
    assert fastrl.evaluate(agent, env, episodes=48, n_envs=48).mean > solved


def test_a_seed_fixes_the_run_on_any_thread_count():
    settings = {"n_steps": 256, "batch_size": 512, "net_arch": [130, 130], **NORMALIZED}
    runs = [
        changes("Pendulum-v1", 2048, threads=t, seed=s, **settings)[0]
        for t, s in ((1, 0), (3, 0), (1, 1))
    ]
    assert same_tensors(runs[0], runs[1]) and not same_tensors(runs[0], runs[2])


def test_torchs_global_state_is_left_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    changes("CartPole-v1", threads=3, net_backend="torch")
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_training_works_under_no_grad_and_a_float64_default(backend):
    expected, _ = changes("Pendulum-v1", net_backend=backend, **NORMALIZED)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            actual, _ = changes("Pendulum-v1", net_backend=backend, **NORMALIZED)
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_tensors(actual, expected)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_at_rate_zero_the_ratio_stays_one_while_the_statistics_move(env):
    moved, reports = changes(env, 512, learning_rate=0, **NORMALIZED)
    assert all(abs(r["approx_kl"]) < 1e-10 and r["clip_fraction"] == 0 for r in reports)
    assert {name for name, change in moved.items() if change.any()} == {
        n for n in moved if "normalizer" in n
    }


@pytest.mark.parametrize(
    "setting",
    [
        {"batch_size": None},
        {"n_epochs": 3},
        {"gamma": 0.5},
        {"gae_lambda": 0.5},
        {"value_target": "reward_to_go"},
        {"clip_range": 1e-4},
        {"clip_range_vf": 1e-3},
        {"normalize_advantage": False},
        {"ent_coef": 0.1},
        {"vf_coef": 1e-3},
        {"max_grad_norm": None},
        {"weight_decay": 0.1},
        {"activation": "relu"},
        {"log_std_init": -1},
        *({name: True} for name in NORMALIZED),
    ],
    ids=str,
)
def test_each_setting_changes_the_update(setting):
    default, changed = (changes("Pendulum-v1", 256, **s)[0] for s in ({}, setting))
    assert not torch.equal(default["critic.layers.0.weight"], changed["critic.layers.0.weight"])


def test_actor_and_critic_apart_have_their_own_rates_and_counts():
    for frozen, settings in (
        ("actor", {"learning_rate": 0}),
        ("critic", {"critic_learning_rate": 0}),
    ):
        moved, [report] = changes("CartPole-v1", **{**APART, **settings})
        assert all(change.any() != name.startswith(frozen) for name, change in moved.items())
        assert (report["gradient_steps"], report["critic_gradient_steps"]) == (2 * 3, 3 * 3)


def test_the_kl_limit_stops_the_actor_but_not_a_separate_critic():
    settings = {"learning_rate": 0.01, "n_epochs": 20, "target_kl": 1e-4}
    assert 1 <= changes("CartPole-v1", **settings)[1][0]["gradient_steps"] < 5
    (report,) = changes("CartPole-v1", **settings, **APART)[1]
    assert report["gradient_steps"] < 5 and report["critic_gradient_steps"] == 9
    assert changes("CartPole-v1", **{**settings, "target_kl": 1e3})[1][0]["gradient_steps"] == 60


def test_a_schedule_spans_each_call_or_else_total_timesteps(caplog):
    def rates(agent, steps):
        return [(r["learning_rate"], r["ent_coef"]) for r in agent.iterate(steps)]

    schedules = {"learning_rate": "lin_0.5", "ent_coef": "lin_1_5", **SMALL}
    agent = PPO(Counter, **schedules)
    assert rates(agent, 256) == rates(agent, 256) == [(0.5, 1), (0.25, 3)]
    agent = PPO(Counter, total_timesteps=512, **schedules)
    assert rates(agent, 256) + rates(agent, 256) == [(0.5, 1), (0.375, 2), (0.25, 3), (0.125, 4)]
    assert "past total_timesteps" not in caplog.text
    assert rates(agent, 256) == [(0, 5), (0, 5)]
    assert "past total_timesteps" in caplog.text


def test_a_budget_is_rounded_up_aloud(caplog):
    (report,) = PPO(Counter, learning_rate="lin_1e-3", n_epochs=1).iterate(1e3)
    assert (report["timesteps"], report["learning_rate"]) == (2048, 1e-3)
    assert "1,000 timesteps are rounded up to 2,048" in caplog.text


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("n_steps", "batch_size"), [(1, 1), (7, 3), (5, 64)])
def test_degenerate_batches_keep_the_weights_finite(backend, n_steps, batch_size):
    env = Counter(length=1000, reward=0.0)
    agent = PPO(env, n_steps=n_steps, batch_size=batch_size, net_backend=backend, **NORMALIZED)
    reports = list(agent.iterate(3 * n_steps))
    assert all(r["episode_return"] is None and r["episode_length"] is None for r in reports)
    assert all(value.isfinite().all() for value in agent.state_dict().values())


def test_reward_statistics_are_those_of_the_discounted_return_and_reports_stay_raw():
    envs = in_turn(Counter(5, reward=3.0), Counter(7, "truncated", reward=3.0))
    agent = PPO(envs, n_envs=2, n_steps=3, batch_size=None, gamma=0.9, normalize_reward=True)
    *_, report = agent.iterate(24)
    running = [30 * (1 - 0.9 ** (t % length + 1)) for length in (5, 7) for t in range(12)]
    state = agent.state_dict()
    assert state["reward_normalizer.mean"].item() == pytest.approx(np.mean(running))
    assert state["reward_normalizer.variance"].item() == pytest.approx(np.var(running))
    assert report["episode_return"] == pytest.approx(np.mean([15, 15, 21]))


def test_divergence_stops_with_finite_weights():
    agent = PPO(lambda: Counter(reward=1e38, length=100), **SMALL)
    with pytest.raises(FastRLError, match="diverged"):
        agent.learn(128)
    assert all(value.isfinite().all() for value in agent.state_dict().values())
