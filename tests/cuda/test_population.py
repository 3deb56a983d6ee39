"""Members that share the fused kernels' launches get the bits that they get alone."""

import pytest
import torch

import fastrl
from fastrl._cli import group_member
from fastrl._cli.train_flags import read_train_flags
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._experiments import worker
from fastrl._experiments.group_dir import Outcome
from fastrl._experiments.lockstep.ppo import StackedPpo
from fastrl._training.agent import internals_of

from support.commands import assert_same_run, read_json, train, untimed
from support.cuda_emulator import take_launches
from support.device_memory import distant_gpu
from support.on_policy import NORMALIZED
from support.toy_envs import same_tensors

TINY = {"preset": False, "n_envs": 3, "n_steps": 8, "net_arch": [8], "max_episode_steps": 10}
PPO = {**TINY, "batch_size": 16, "n_epochs": 2}
ROLLOUT = 24
CASES = {
    "every coefficient": (
        fastrl.PPO,
        "Pendulum-v1",
        {**PPO, **NORMALIZED},
        {
            "learning_rate": [1e-2, "lin_0.003", lambda left: 0.02 * left**2],
            "gamma": [0.9, 0.99, "lin_0.5_0.9"],
            "gae_lambda": [0.5, 1.0, 0.9],
            "clip_range": [0.01, 0.2, 0.3],
            "clip_range_vf": [0.01, 0.2, 0.3],
            "vf_coef": [0.1, 0.5, 1],
            "ent_coef": [0, 0.1, "lin_0.5"],
            "bounds_loss_coef": [0.1, 1, 2],
            "max_grad_norm": [0.1, None, 1],
            "weight_decay": [0, 0.1, 0.2],
            "target_kl": [1e-6, None, 1],
            "reward_shift": [0, 8, -1],
            "reward_scale": [1, 0.1, 2],
            "reward_clip": [None, 0.5, 1],
            "log_std_init": [0, -1, 0.5],
        },
    ),
    "a2c": (fastrl.A2C, "CartPole-v1", {**TINY, "ortho_init": False}, {}),
    "adaptive rate and a trunk": (
        fastrl.PPO,
        "LunarLanderContinuous-v3",
        {**PPO, "shared_trunk": True, "std_mode": "state_dependent", "adapt_every": "epoch"},
        {"desired_kl": [1e-9, 0.01, 1], "log_std_init": [0, -1, 0.5]},
    ),
    "a separate critic": (
        fastrl.PPO,
        "Pendulum-v1",
        {**PPO, "std_mode": "fixed", "actor_value_head": True, "clip_range_vf": 0.1},
        {"critic_learning_rate": [1e-3, 1e-2, "lin_0.1"], "critic_max_grad_norm": [0.1, 1, 2]},
    ),
    "a critic that comes first": (
        fastrl.A2C,
        "Acrobot-v1",
        {**TINY, **NORMALIZED, "baseline_fit": "current", "value_target": "reward_to_go"}
        | {"critic_batch_size": 12, "n_critic_updates": 2},
        {},
    ),
}


def assert_same_agent(member, alone):
    (counters, tensors), (others, wanted) = (internals_of(a).state_copy() for a in (member, alone))
    assert untimed(counters) == untimed(others)
    assert same_tensors(tensors, wanted)
    assert member.settings == alone.settings


def learn(agent, timesteps):
    *_, report = agent.iterate(timesteps)
    return untimed(report)


@pytest.mark.parametrize("case", CASES)
def test_each_member_equals_the_agent_trained_alone(compiled_gpu, case):
    algorithm, env, settings, vary = CASES[case]
    settings, seeds = settings | {"device": str(compiled_gpu.device)}, [5, 0, 2**40]
    population = fastrl.Population(algorithm, env, seeds=seeds, vary=vary, **settings)
    population.learn(2 * ROLLOUT).learn(ROLLOUT)
    assert len(population._members._batch_of) == 3
    for index, seed in enumerate(seeds):
        own = {name: values[index] for name, values in vary.items()}
        alone = algorithm(env, seed=seed, **own, **settings)
        report = learn(alone.learn(2 * ROLLOUT), ROLLOUT)
        assert list(untimed(population.reports[index]).items()) == list(report.items())
        assert_same_agent(population[index], alone)
    assert_same_agent(population[2].learn(ROLLOUT), alone.learn(ROLLOUT))


def test_what_the_user_does_to_a_member_carries_over(compiled_gpu, caplog):
    settings = {**PPO, **NORMALIZED, "desired_kl": 0.01, "device": str(compiled_gpu.device)}
    population = fastrl.Population(fastrl.PPO, "CartPole-v1", seeds=range(4), **settings)
    held = population[:3]
    alone = [fastrl.PPO("CartPole-v1", seed=seed, **settings) for seed in range(4)]
    for agents, trained in ((held, [population]), (alone, alone)):
        for each in trained:
            each.learn(ROLLOUT)
        agents[0].load_state_dict(agents[1].state_dict())
        agents[1].update_settings(ent_coef=0.5)
        agents[2].learn(ROLLOUT)
        for each in trained:
            each.learn(ROLLOUT)
    assert population[0] is held[0] and sorted(population._members._batch_of) == [0, 1, 3]
    assert "member 2 now differs" in caplog.text
    for member, agent in zip(population, alone, strict=True):
        assert_same_agent(member, agent)


def test_a_diverged_member_and_one_of_another_shape_leave_the_others_alone(compiled_gpu, caplog):
    settings = {**PPO, "device": str(compiled_gpu.device)}
    del settings["net_arch"]
    vary = {"reward_scale": [1, 1e38, 1, 1, 1], "net_arch": [[8], [8], [4], [8], [8]]}
    population = fastrl.Population(fastrl.PPO, "Pendulum-v1", seeds=range(5), vary=vary, **settings)
    with torch.no_grad():
        internals_of(population[4]).policy.actor.parameters.fill_(torch.nan)
    population.learn(2 * ROLLOUT)
    assert sorted(population.errors) == [1, 4] and "train in 2 turns" in caplog.text
    assert "diverged" in str(population.errors[1]) and "policy" in str(population.errors[4])
    assert all(tensor.isfinite().all() for tensor in population[1].state_dict().values())
    for seed in (0, 2, 3):
        alone = fastrl.PPO("Pendulum-v1", seed=seed, net_arch=vary["net_arch"][seed], **settings)
        assert_same_agent(population[seed], alone.learn(2 * ROLLOUT))


def test_what_rules_out_shared_launches_is_said(compiled_gpu, caplog):
    settings = {**PPO, "variant": "ewma", "device": str(compiled_gpu.device)}
    population = fastrl.Population(fastrl.PPO, "CartPole-v1", seeds=[3], **settings).learn(ROLLOUT)
    assert "variant=ewma rules out sharing the GPU's launches" in caplog.text
    assert_same_agent(population[0], fastrl.PPO("CartPole-v1", seed=3, **settings).learn(ROLLOUT))


def test_launches_and_waits_do_not_grow_with_the_members(emulated):
    settings, costs = {**PPO, **NORMALIZED, "max_episode_steps": 5, "device": "cuda"}, []
    with distant_gpu(emulated) as gpu:
        for members in (2, 4):
            population = fastrl.Population(
                fastrl.PPO, "Pendulum-v1", seeds=range(members), **settings
            )
            population.learn(ROLLOUT)
            take_launches(emulated), gpu.take_waits()
            population.learn(2 * ROLLOUT)
            costs.append((take_launches(emulated), gpu.take_waits()))
        alone = fastrl.PPO("Pendulum-v1", seed=3, **settings).learn(ROLLOUT)
        take_launches(emulated)
        alone.learn(2 * ROLLOUT)
        assert costs[0] == costs[1] and costs[0][0] == take_launches(emulated)
        # Two waits for each update, and one for the latest episodes at the end.
        assert costs[0][1] == {"read": 2 * 2 + 1}
        assert_same_agent(population[3], alone)


def test_a_groups_runs_share_launches_and_equal_runs_alone(compiled_gpu, tmp_path, monkeypatch):
    """It calls what a worker process would, since the emulator is only in this one."""
    news = []
    monkeypatch.setattr(worker, "send", news.append)
    flags = (
        f"--env Pendulum-v1 --device {compiled_gpu.device} --no-preset --n-envs 3 --n-steps 8"
        " --batch-size 16 --n-epochs 1 --net-arch 8 --max-episode-steps 10 --normalize-obs"
        " --normalize-reward --total-timesteps 96 --learning-rate lin_0.1 --eval-episodes 1"
        " --eval-freq 48 --periodic-eval-episodes 1 --save-seconds 0 --stop-at-return -65"
    )
    given = read_train_flags(flags.split(), SINGLE_PROCESS)
    plan, seeds, iterate = group_member.plan(given, 0, 2, 2, 0), (0, 1, 2, 3), StackedPpo.iterate
    assert plan.workers == 1 and plan.batch > len(seeds)
    sizes = []

    def interrupt_the_second(self, progress):
        sizes.append(len(self.is_active))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return iterate(self, progress)

    monkeypatch.setattr(StackedPpo, "iterate", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        group_member.train(given, tmp_path, seeds[:3], plan)
    group_member.train(given, tmp_path, seeds, plan)
    assert sizes[:5] == [3] * 5, "the resumed runs go on together, and the new one after them"
    outcomes, endings = {seed: what for seed, what in news if isinstance(what, Outcome)}, set()
    for seed in seeds:
        assert train(f"{flags} --seed {seed} --run-dir {tmp_path}/alone_{seed}") == 0
        assert_same_run(tmp_path / f"seed_{seed}", tmp_path / f"alone_{seed}")
        found, wanted = (
            read_json(tmp_path / f"{n}_{seed}/summary.json") for n in ("seed", "alone")
        )
        assert untimed(found) | {"threads": 0} == untimed(wanted) | {"threads": 0}
        assert outcomes[seed] == Outcome(wanted["eval_return_mean"])
        endings.add(found["ended_by"])
    assert endings == {"stop_at_return", "total_timesteps"}
