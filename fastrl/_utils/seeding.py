"""Independent random streams, hashed from one seed. With `seed + i`, runs would share streams."""

import itertools
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]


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


def seed_sequence_words(seeds: Words) -> NDArray[np.uint64]:
    """`np.random.SeedSequence(seed).generate_state(4, np.uint64)` for each seed, as [seeds, 4].

    NumPy takes ten seconds for a million seeds, which a population's environments may well have.
    """

    def hasher(factor: int, multiplier: int) -> Callable[[Words], Words]:
        def hashed(words: Words) -> Words:
            nonlocal factor
            words = words ^ np.uint32(factor)
            factor = factor * multiplier % 2**32
            words = words * np.uint32(factor)
            return words ^ (words >> np.uint32(16))

        return hashed

    into_pool, out_of_pool = hasher(0x43B0D7E5, 0x931E8875), hasher(0x8B51F9DD, 0x58F38DED)
    pool = [into_pool(words) for words in (seeds, *[np.zeros_like(seeds)] * 3)]
    for source, target in itertools.permutations(range(4), 2):
        mixed = np.uint32(0xCA01F9DD) * pool[target]
        mixed -= np.uint32(0x4973F715) * into_pool(pool[source])
        pool[target] = mixed ^ (mixed >> np.uint32(16))
    halves = np.stack([out_of_pool(words) for words in pool * 2], 1).astype(np.uint64)
    return halves[:, 0::2] | (halves[:, 1::2] << np.uint64(32))
