"""PPO's speed on Pong, against Stable-Baselines3's, both at the RL Zoo's settings.

Each library runs in a process of its own, since they would share torch's threads and the heap.
They take turns, and each is judged by its quickest update. With `--threads 1 --cpu-time`, the
result holds on a busy machine too.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import harness
import torch

import fastrl

GAME = "PongNoFrameskip-v4"
N_ENVS, N_STEPS = 8, 128
SHARED = {
    "n_steps": N_STEPS,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "vf_coef": 0.5,
    "ent_coef": 0.01,
    "device": "cpu",
}
BAR = 2


def _fastrl_update(backend: str, threads: int) -> harness.Work:
    agent = fastrl.PPO(
        GAME,
        env_backend=backend,
        n_envs=N_ENVS,
        net_arch=[],
        threads=threads,
        preset=False,
        **SHARED,
    )
    return lambda: agent.learn(N_ENVS * N_STEPS)


def _sb3_update(vectorizer: str, threads: int) -> harness.Work:
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_atari_env

    torch.set_num_threads(threads)
    envs = make_atari_env(f"ale_py:{GAME}", N_ENVS, 0, vec_env_cls=getattr(vec_env, vectorizer))
    model = PPO("CnnPolicy", vec_env.VecFrameStack(envs, 4), seed=0, **SHARED)
    return lambda: model.learn(N_ENVS * N_STEPS, reset_num_timesteps=False)


def _best_seconds(make: Callable[..., harness.Work], kind: str, args: argparse.Namespace) -> float:
    clock = time.process_time if args.cpu_time else time.perf_counter
    update = make(kind, args.threads)
    update()
    seconds = []
    for _ in range(args.updates):
        started = clock()
        update()
        seconds.append(clock() - started)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock's time")
    parser.add_argument("--updates", type=int, default=3, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    harness.start(f"PPO on {GAME}, threads {args.threads}")
    contenders = {"fastrl, ale-py": (_fastrl_update, "ale")}
    if harness.peer("envpool"):
        contenders["fastrl, EnvPool"] = (_fastrl_update, "envpool")
    if harness.peer("stable_baselines3") and harness.peer("cv2"):
        contenders["SB3, DummyVecEnv"] = (_sb3_update, "DummyVecEnv")
        if args.threads > 1 and not args.cpu_time:
            contenders["SB3, SubprocVecEnv"] = (_sb3_update, "SubprocVecEnv")

    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds = process.submit(_best_seconds, *contender, args).result()
            best[name] = min(best[name], seconds)
    peers = [seconds for name, seconds in best.items() if name.startswith("SB3")]
    for name, seconds in best.items():
        line = f"  {name:<22}{N_ENVS * N_STEPS / seconds:8,.0f} steps/s"
        if peers and name.startswith("fastrl"):
            ratio = min(peers) / seconds
            line += f"{ratio:8.2f}x the faster SB3{harness.verdict(ratio, BAR)}"
        print(line)


if __name__ == "__main__":
    main()
