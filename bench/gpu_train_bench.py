"""Training on the native CartPole with 16,384 environments, all of it on the GPU."""

import time

import harness

import fastrl

ENVS, UPDATES, BAR = 16_384, 30, 10


def main() -> None:
    harness.start(f"CartPole-v1, {ENVS:,} environments, the rest from its preset", "cuda")
    agent = fastrl.PPO("CartPole-v1", n_envs=ENVS, device="cuda", strict=True)
    settings = agent._settings
    rollout = ENVS * settings.rollout_steps
    print(f"{settings.n_steps} steps, batch {settings.batch_size:,}, {settings.n_epochs} epochs")
    # The first update seeds the environments and starts cuBLAS.
    reports = agent.iterate((1 + UPDATES) * rollout)
    first, started = next(reports), time.perf_counter()
    *_, last = reports
    seconds = time.perf_counter() - started
    if not last["episode_return"] > 5 * first["episode_return"]:
        raise SystemExit(f"it has not learnt: the return is {last['episode_return']:.1f}")
    rate = UPDATES * rollout / seconds / 1e6
    collecting = last["collect_seconds"] - first["collect_seconds"]
    print(f"return {last['episode_return']:.0f}; {collecting / seconds:.0%} of the time collecting")
    print(f"{rate:.1f}M steps/s{harness.verdict(rate, BAR, unit='M')}")


if __name__ == "__main__":
    main()
