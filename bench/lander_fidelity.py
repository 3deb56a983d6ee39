"""The native landers against Gymnasium's Box2D ones, on the same seeds."""

import argparse
from functools import partial

import landers
import numpy as np

WINDY = {"enable_wind": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    episodes = parser.parse_args().episodes
    for env_id in ("LunarLander-v3", "LunarLanderContinuous-v3"):
        errors = np.concatenate([landers.flight_errors(env_id, episodes, **k) for k in ({}, WINDY)])
        close = errors <= 1e-3
        print(
            f"{env_id}, 40 steps in flight: {close.sum():,} of {len(errors):,} episodes within the"
            f" bar of 1e-3, at most {errors[close].max():.1e}; the largest error {errors.max():.1e}"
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
