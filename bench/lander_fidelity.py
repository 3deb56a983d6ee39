"""The native landers against Gymnasium's Box2D ones, on the same seeds."""

import argparse
from functools import partial

import landers

WINDY = {"enable_wind": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    episodes = parser.parse_args().episodes
    for env_id in ("LunarLander-v3", "LunarLanderContinuous-v3"):
        error = max(landers.flight_error(env_id, episodes, **kwargs) for kwargs in ({}, WINDY))
        print(
            f"{env_id}: {error:.1e} over 40 steps in flight, {'met' if error < 1e-3 else 'MISSED'}"
        )
        trained = landers.trained_policy(env_id)
        heuristic = partial(landers.heuristic_policy, env_id)
        for name, policy, kwargs in (
            ("random", partial(landers.random_policy, env_id), {}),
            ("heuristic", heuristic, {}),
            ("heuristic in wind", heuristic, WINDY),
            ("trained", lambda trained=trained: trained, {}),
        ):
            found = landers.Agreement.measure(env_id, policy, episodes, **kwargs)
            print(
                f"  {name:<18} Box2D's return {found.box2d_return:7.1f}, ours"
                f" {found.return_gap:+5.2f}; length {found.length_gap:+6.1%}; within 50 points"
                f" {found.within_50:6.1%}, within 1 {found.within_1:6.1%};"
                f" {'met' if found.holds else 'MISSED'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
