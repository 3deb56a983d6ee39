"""Independent random streams, hashed from one seed. With `seed + i`, runs would share streams."""

from enum import IntEnum

import numpy as np


class RngStream(IntEnum):
    """The id of each random stream. Seeded results depend on these, so never change a number."""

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
    SDE_MATRICES = 14


def stream_key(seed: int, stream: RngStream, index: int = 0) -> int:
    """Returns the 64-bit key of a random stream."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), index))
    return int(sequence.generate_state(1, np.uint64)[0])


def first_env_seed(seed: int, stream: RngStream, index: int = 0) -> int:
    """Environment instance `i` is seeded with this plus `i`. Some simulators need an int32."""
    return stream_key(seed, stream, index) % (2**31 - 2**24)
