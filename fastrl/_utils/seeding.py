"""Independent random streams from one seed. Hashed, since `seed + i` makes runs share streams."""

from enum import IntEnum

import numpy as np


class RngStream(IntEnum):
    """These numbers decide what a seed gives: add to them, but never change one."""

    WEIGHTS = 0
    TRAINING_ENVS = 1
    TRAINING_ACTIONS = 2
    SHUFFLING = 3
    PREDICTED_ACTIONS = 4
    EVALUATION_ENVS = 5
    EVALUATION_ACTIONS = 6
    REPLAY = 7
    TARGET_ACTIONS = 8
    ACTOR_ACTIONS = 9
    REPLAY_COUNTS = 10
    MATCHES = 11
    OPPONENT_ACTIONS = 12
    OTHERS_ACTIONS = 13


def stream_key(seed: int, stream: RngStream, index: int = 0) -> int:
    """A 64-bit key."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), index))
    return int(sequence.generate_state(1, np.uint64)[0])


def first_env_seed(seed: int, stream: RngStream, index: int = 0) -> int:
    """Environment i takes this plus i, which stays in the int32 range that some simulators need."""
    return stream_key(seed, stream, index) % (2**31 - 2**24)
