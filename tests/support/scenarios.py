"""What the ranks of the tests run. The tests call the same functions for one process alone."""

import logging
import os
import pickle
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from torch import nn

import fastrl
from fastrl._buffers.rollout import CPU
from fastrl._distributed.world import world
from fastrl._models.normalizers import RunningMoments
from fastrl.ops._device import Gpu

from support import cuda_emulator, off_policy, on_policy, rich_envs
from support.commands import untimed
from support.internals import backend_of, opponent_pool_of, shared_tensors_of, snapshot_of
from support.on_policy import NORMALIZED
from support.toy_envs import Counter, Faulty, explode, replacing, same_tensors

SMALL = {"preset": False, "n_steps": 16, "n_epochs": 2, "net_arch": [8], "threads": 1}
ALL_ENVS = 12
# Each of these must give what one process gives with all of the environments.
AS_ONE = {
    "categorical": ("CartPole-v1", NORMALIZED),
    "gaussian": ("Pendulum-v1", {**NORMALIZED, "max_episode_steps": 9, "clip_range_vf": 0.1}),
    "torch": ("CartPole-v1", {"net_backend": "torch", "env_backend": "gymnasium"}),
    "kl_stop": ("CartPole-v1", {"target_kl": 1e-3, "learning_rate": 0.01, "n_epochs": 30}),
    "adaptive": ("CartPole-v1", {"desired_kl": 1e-4, "n_critic_updates": 3, "n_epochs": 6}),
}


def outcome(agent, timesteps, callback=None):
    """The reports, and the weights and the optimiser after each."""
    reports, states = [], []
    for report in agent.iterate(timesteps, callback):
        reports.append(report)
        states.append({n: t.clone() for n, t in shared_tensors_of(agent).items()})
    return reports, states


def as_one():
    results = {}
    for name, (env, settings) in AS_ONE.items():
        shape = {"n_envs": ALL_ENVS // world().size, "batch_size": None}
        agent = fastrl.PPO(env, **SMALL | shape | {"learning_rate": 3e-3} | settings)
        results[name] = outcome(agent, 3 * 16 * ALL_ENVS)
    return results


# The same for the other algorithms, which take whole batches here.
ON_POLICY_AS_ONE = {
    "a2c": ("CartPole-v1", {"normalize_advantage": True, "baseline": "linear"}),
    "kl_penalty": (
        "Pendulum-v1",
        {"n_epochs": 4, "kl_penalty_hinge": 1e4, "kl_penalty_target": 1e-5},
    ),
    "ewma": ("CartPole-v1", {"baseline_fit": "both", "clip_range": 0.2}),
    "ppg": ("Pendulum-v1", {"std_mode": "state_dependent", "net_backend": "torch"}),
    "trpo": (
        "Pendulum-v1",
        {**NORMALIZED, "target_kl": 0.2, "cg_damping": 0.01, "cg_max_steps": 2},
    ),
    "npg": (
        "CartPole-v1",
        {"batch_episodes": 24, "normalize_obs": True, "warmup_episodes": 12, "cg_max_steps": 2},
    ),
}


def on_policy_as_one():
    results, ranks = {}, world().size
    for algo, (env, settings) in ON_POLICY_AS_ONE.items():
        shares = {
            name: value // ranks for name, value in settings.items() if name.endswith("_episodes")
        }
        shape = {"n_envs": ALL_ENVS // ranks, "threads": 1} | (
            {} if algo == "a2c" else {"batch_size": None}
        )
        results[algo] = outcome(
            on_policy.make(algo, env, **settings | shares | shape), 3 * 32 * ALL_ENVS
        )
    return results


def on_policy_resuming():
    """Resumes each algorithm while it has state that carries over to its next update."""
    results = []
    for algo in ("ppg", "kl_penalty", "ewma", "trpo"):
        subsample = {"sub_sampling_factor": 3} if algo == "trpo" else {}
        whole = on_policy.make(
            algo, "Pendulum-v1", threads=1, baseline_fit="both", **subsample
        ).learn(1)
        whole.save(path := f"own{world().rank}/{algo}")
        results.append(
            [snapshot_of(a.learn(1).learn(1)).tensors for a in (fastrl.load(path), whole)]
        )
    return results


def on_policy_without_samples():
    results = []
    for algo in on_policy.MEMBERS:
        env = SyncVectorEnv([partial(Counter, 1 + 100 * world().rank)] * (1 + 2 * world().rank))
        settings = {
            "n_envs": env.num_envs,
            "n_steps": 1,
            "max_episode_steps": None,
            "baseline": "linear",
        }
        results.append(outcome(on_policy.make(algo, env, threads=1, **settings), 14))
    return results


def off_policy_learning():
    """Also each rank's stored actions, and its first gradient before and after the sum."""
    results = {}
    for algo in off_policy.MEMBERS:
        agent = off_policy.make(algo, threads=1, n_envs=1 + world().rank, normalize_obs=True)
        gradients, total = [], world().sum_gradient

        def recording(message, gradients=gradients, total=total):
            gradients.append(message.copy())
            total(message)
            gradients.append(message.copy())

        with mock.patch.object(world(), "sum_gradient", recording):
            found = outcome(agent, 90)
        results[algo] = (*found, off_policy.replay_of(agent)["actions"], gradients[:2])
    return results


def off_policy_resuming():
    """From rank 0's file, which the other ranks never see, and from a run."""
    results = []
    for algo in ("sac", "ddpg", "dqn", "acer"):
        # The first half of the run has a budget of its own, so beta must not follow a schedule.
        own = {"prioritized_replay": True, "prioritized_replay_beta": 0.5} if algo == "dqn" else {}
        make = partial(off_policy.make, algo, threads=1, total_timesteps=240, **own)
        first = make().learn(120)
        if world().rank == 0:
            first.save(f"own0/{algo}")
        resumed = fastrl.load(f"own0/{algo}") if world().rank == 0 else make()
        quiet = {"eval_episodes": 0, "quiet": True}
        fastrl.train(make(total_timesteps=120), run_dir=algo, save_seconds=0, **quiet)
        from_run = fastrl.load(algo, total_timesteps=240)
        fastrl.train(from_run, resume=algo, **quiet)
        results.append(
            [*map(off_policy.whole_state, (make().learn(240), resumed.learn(120), from_run))]
        )
    return results


def minibatches(shuffle=None):
    """Also the sample indices in each epoch's order."""
    module, orders = fastrl._algos.common.sgd, []
    original = module.shuffle

    def recording(order, *key):
        (shuffle or original)(order, *key)
        orders.append(order.clone())

    ranks = world().size
    agent = fastrl.PPO("CartPole-v1", **SMALL, n_envs=ALL_ENVS // ranks, batch_size=84 // ranks)
    module.shuffle = recording
    try:
        return *outcome(agent, 2 * 16 * ALL_ENVS), orders
    finally:
        module.shuffle = original


def uneven(lengths=((1,), (3, 5, 1000))):
    """Other numbers of environments, of episodes, and of steps that only reset."""
    own = lengths[world().rank] if world().size > 1 else sum(lengths, ())
    makers = [partial(Counter, length, reward=length / 10, offset=length) for length in own]
    settings = SMALL | NORMALIZED | {"batch_size": None, "learning_rate": 3e-3}
    return outcome(fastrl.PPO(SyncVectorEnv(makers), **settings), 150)


def a_rank_without_samples():
    """Every other step of rank 0 only resets its environment."""
    env = SyncVectorEnv([partial(Counter, 1 + 100 * world().rank)] * (1 + 2 * world().rank))
    return outcome(fastrl.PPO(env, **SMALL | NORMALIZED | {"n_steps": 1, "batch_size": 2}), 14)


def moments():
    results = []
    for offset in (0, 1e9):
        running = RunningMoments(1, world())
        for _ in range(3):
            running.update(torch.full((4, 1), offset + 10 * world().rank, dtype=torch.float64))
        results.append(
            [tensor.item() for tensor in (running.count, running.mean, running.variance)]
        )
    return results


def sums():
    """Of arrays that go through shared memory, and of those that do not."""
    arrays = [np.full(n, world().rank + 1, t) for n in (3, 100_000) for t in ("f4", "f8", "i8")]
    for array in arrays:
        world().sum(array)
    totals = {float(total) for array in arrays for total in np.unique(array)}
    return totals, world().largest(-world().rank), world()._shared is not None


def unlike_starts():
    """Custom modules that start differently, with statistics that a rank's samples would move."""
    torch.manual_seed(world().rank)
    encoder = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4))
    envs = [Counter(offset=world().rank) for _ in range(3)]
    agent = fastrl.PPO(iter(envs).__next__, encoder=encoder, n_envs=3, batch_size=16, **SMALL)
    return *outcome(agent, 192), [env.seeds[0] for env in envs], [env.actions for env in envs]


def everything_at_once():
    """Whole, and through a file. Python's episodes restart there, so the whole run's do too."""
    settings = rich_envs.SMALL | NORMALIZED | {"central_critic": True, "rnn": "lstm", "rnn_size": 4}
    whole = fastrl.PPO("Everything-v0", sequence_length=5, threads=1, **settings).learn(96)
    whole.save(path := f"everything{world().rank}.safetensors")
    whole.close()
    return outcome(whole, 96), outcome(fastrl.load(path), 96)


def recurrent_as_one():
    shape = {"n_envs": ALL_ENVS // world().size, "batch_size": None, "learning_rate": 3e-3}
    own = {"central_critic": True, "rnn": "gru", "rnn_size": 4, "sequence_length": 5}
    return outcome(
        fastrl.PPO(
            partial(rich_envs.everything, rich_envs.VECTOR), **SMALL | NORMALIZED | shape | own
        ),
        32 * ALL_ENVS,
    )


def self_play():
    pool = {"self_play": True, "promotion_games": 30, "promotion_score": 0, "batch_size": 16}
    agent = fastrl.PPO(partial(rich_envs.Race, (1, 2)), n_envs=2 + world().rank, **pool, **SMALL)
    reports, _ = outcome(agent, 400)
    agent.save(path := f"pool{world().rank}.safetensors")
    return reports, *(opponent_pool_of(a) for a in (agent, fastrl.load(path)))


def on_devices(gpu=None, **given):
    """With a `gpu`, this rank takes its way on CPU tensors, and MPI claims to read them."""
    settings = SMALL | NORMALIZED | AS_ONE["kl_stop"][1] | {"desired_kl": 1e-3, "batch_size": None}
    with (
        mock.patch.dict("fastrl.ops._device._GPUS", {CPU: gpu} if gpu else {}),
        mock.patch.object(world(), "_cuda_aware", True, create=True),
        mock.patch("torch.cuda.current_stream"),
    ):
        agent = fastrl.PPO("CartPole-v1", **settings | {"n_envs": ALL_ENVS // world().size} | given)
        reports = list(agent.iterate(3 * 16 * ALL_ENVS))
    assert agent.backend["update"] == ("python" if gpu and not gpu.module else "fused")
    return [report["gradient_steps"] for report in reports], agent.state_dict()


def unlike_devices():
    """Each case has the gradient steps and the weights."""
    fused, is_last = (
        Gpu(CPU, cuda_emulator.load(cuda_emulator.build())),
        world().rank == world().size - 1,
    )
    return {
        "torch beside a CPU": on_devices(Gpu(CPU, None) if is_last else None),
        "fused beside a CPU": on_devices(fused if is_last else None),
        "both fused": on_devices(fused),
        "uneven minibatches": on_devices(
            fused if is_last else None, n_envs=8 if is_last else 4, batch_size=50, n_epochs=3
        ),
    }


def callbacks():
    class Scores(fastrl.Callback):
        def on_episode_end(self, run, episode):
            run.record("length", episode.length)

    def stop_at_the_second(run, report):
        run.record("only_here", 7)
        if report["updates"] == 2:
            run.stop()

    last = world().rank == world().size - 1
    agent = fastrl.PPO(Counter(8 if last else 2), **SMALL, batch_size=8)
    reports, _ = outcome(agent, 1e6, [Scores(), *[stop_at_the_second] * last])
    for _ in agent.iterate(1e6):
        if last:
            break
    return reports, agent.num_timesteps, agent.learn(1).state_dict()


def resuming():
    """Each rank has a folder of its own, and in the end only rank 0 has the file."""
    rank, rollout = world().rank, 16 * 2 * world().size
    settings = SMALL | NORMALIZED | {"n_envs": 2, "batch_size": 8, "desired_kl": 0.01}
    make = partial(fastrl.PPO, "Pendulum-v1", frame_stack=2, **settings)
    path, within = Path(f"own{rank}/agent.safetensors"), Path(f"own{rank}/within.safetensors")
    whole = make()
    for report in whole.iterate(4 * rollout):
        if report["updates"] == 2 and rank == world().size - 1:
            whole.save(within)
    make().learn(2 * rollout).save(path)
    others = [
        fastrl.load(path),
        fastrl.load(path) if rank == 0 else make(),
        fastrl.load(f"own{world().size - 1}/within.safetensors"),
    ]
    return [
        snapshot_of(agent).tensors for agent in (whole, *(a.learn(2 * rollout) for a in others))
    ]


def whole_run():
    agent = fastrl.PPO("CartPole-v1", **SMALL, n_envs=2, batch_size=16, total_timesteps=1e4)
    stop = {"eval_freq": 128, "periodic_eval_episodes": 3, "stop_at_return": 0}
    summary = fastrl.train(agent, run_dir="run", eval_episodes=5, quiet=True, **stop)
    return summary, fastrl.evaluate(agent, episodes=5).mean, snapshot_of(agent).tensors


def caught_failures():
    """What each rank catches, and that they can still train afterwards."""
    rank, caught = world().rank, []
    small = partial(fastrl.PPO, **SMALL, batch_size=8)
    for attempt in (
        lambda: small(Faulty(explode, at=20 if rank else 0)).learn(1e6),
        lambda: small(Faulty(replacing(1, np.nan), at=0 if rank else 20)).learn(1e6),
        lambda: small(Counter(), gamma=0.9 + 0.01 * rank).learn(1e6),
        lambda: small(Counter()).learn(100 + rank),
        lambda: small("CartPole-v1" if rank else "Acrobot-v1").learn(100),
    ):
        try:
            attempt()
        except Exception as error:
            caught.append(f"{type(error).__name__}: {error}")
    return caught, small(Counter()).learn(64).state_dict()


def changing_settings():
    """Agents that were changed on every rank and made so, and the error of a change on one rank."""
    changes, pairs = {"gamma": 0.5, "batch_size": 6, "max_grad_norm": 0.01}, []
    for make in (partial(on_policy.make, "ppo"), partial(off_policy.make, "sac")):
        changed = make(threads=1)
        changed.update_settings(**changes)
        pairs.append([one.learn(40).state_dict() for one in (changed, make(threads=1, **changes))])
    seen, flags = np.zeros((5, 3)), {"terminated": [1] * 5, "truncated": [0] * 5}
    steps = {"observations": seen, "next_observations": seen, "actions": seen[:, :1]}
    if world().rank:
        changed.replay_buffer.add(**steps, rewards=[9] * 5, **flags)
    changed.learn(40, lambda run, _: run.agent.update_settings(batch_size=4))
    stored = len(changed.replay_buffer)
    with pytest.raises(fastrl.FastRLError) as caught:
        changed.learn(99, lambda run, _: run.agent.update_settings(gradient_steps=1 + world().rank))
    return pairs, stored, str(caught.value)


def warnings():
    handler, said = logging.Handler(), []
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("fastrl").addHandler(handler)
    device = "cuda:99" if world().rank else "cpu"
    own = {"device": device, "seed": world().rank}
    fastrl.PPO("Pendulum-v0", **SMALL, n_envs=1, batch_size=8, **own).learn(32)
    return list(said)


def env_workers():
    class Reporting(Counter):
        def step(self, action):
            inherited = [name for name in os.environ if name.startswith(("PMI_", "OMPI_COMM_"))]
            return *super().step(action)[:4], {"seen": (inherited, "mpi4py.MPI" in sys.modules)}

    class Listening(fastrl.Callback):
        def on_episode_end(self, run, episode):
            seen.append(episode.info["seen"])

    seen = []
    agent = fastrl.PPO(Reporting, **SMALL, n_envs=1, batch_size=8, env_workers=1)
    agent.learn(32, Listening()).close()
    return seen


def threads():
    return backend_of(fastrl.PPO(Counter())).threads, len(os.sched_getaffinity(0))


def staging():
    """The way of a GPU's gradient, taken by a CPU tensor: through host memory, and directly."""
    comm, results, like = world(), [], torch.empty_like
    for aware in (False, True):
        tensor = torch.full((5,), comm.rank + 1.0)
        with (
            mock.patch.object(comm, "_cuda_aware", aware),
            mock.patch.object(comm, "all_on_gpus", True),
            mock.patch("torch.cuda.current_stream") as stream,
            mock.patch("torch.empty_like", side_effect=lambda t, **_: like(t)) as staged,
        ):
            comm.sum_gradient(tensor)
        pinned = [call.kwargs["device"] for call in staged.call_args_list]
        results.append((tensor.tolist(), pinned, stream().synchronize.call_count))
    return results, comm._cuda_aware


def host():
    interfaces = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    received = {
        line.split(":")[0].strip(): int(line.split(":")[1].split()[0]) for line in interfaces
    }
    return world().local_size, received


def finalize_by_hand():
    from mpi4py import MPI

    fastrl.PPO(Counter(), **SMALL, batch_size=8).learn(32)
    if world().rank:
        MPI.Finalize()


def assert_identical(outcomes):
    (reports, states, *_), *others = outcomes
    for other_reports, other_states, *_ in others:
        assert reports == other_reports
        assert all(same_tensors(*both) for both in zip(states, other_states, strict=True))


def assert_as_one(outcomes, alone):
    assert_identical(outcomes)
    for report, expected in zip(outcomes[0][0], alone[0], strict=True):
        assert untimed(report) == pytest.approx(untimed(expected), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(outcomes[0][1], alone[1], rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    results = {name: globals()[name]() for name in sys.argv[1:]}
    Path(f"rank{world().rank}.pickle").write_bytes(pickle.dumps(results))
