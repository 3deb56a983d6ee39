"""Compares a `CompiledEnv`'s compiled code with the interpreter, when it is first used."""

import numpy as np
from gymnasium import spaces

from fastrl._envs.compiled.task import CompiledTask
from fastrl._envs.compiled.vec_env import CompiledEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import take
from fastrl._utils.errors import RunError, log

_STEPS = 32
_TOLERANCE = 1e-4
_CHECKED: set[str] = set()


def open_checked(
    task: CompiledTask, count: int, threads: int, codec: StepCodec, *, raw: bool = False
) -> CompiledEnvs:
    envs = CompiledEnvs(task, count, threads, codec, raw=raw)
    if envs.program.digest not in _CHECKED:
        _CHECKED.add(envs.program.digest)
        if (difference := _first_difference(CompiledEnvs(task, 1, 1, codec, raw=raw))) is not None:
            log.warning(
                f"the compiled {task.name} differs from the interpreted one from seed 0:"
                f" {difference}. Look for arithmetic on booleans, or on arrays of narrow integers"
                " that are not fields"
            )
    return envs


def _random_action(envs: CompiledEnvs, rng: np.random.Generator) -> Array:
    """A batch of one action, which the mask allows."""
    codec, mask = envs.action_codec, envs.buffers.observations[0, envs.entry.mask]
    scores = rng.random(codec.logits) + (mask != 0 if mask.size else 0)
    parts = np.split(scores, np.cumsum(codec.segments, dtype=int))[:-1]
    sample = np.array([[*(part.argmax() for part in parts), *rng.normal(size=codec.dims)]])
    action: Array = codec.decode(
        sample[:, 0] if isinstance(codec.space, spaces.Discrete) else sample
    )
    return action


def _first_difference(envs: CompiledEnvs) -> str | None:
    env, rng, b = envs.task.copy_of_sample(), np.random.default_rng(0), envs.buffers
    encode = envs.codec.observations.encode
    needs_reset = True
    for step in range(_STEPS):
        action = None if needs_reset else _random_action(envs, rng)
        try:
            if action is None:
                envs.restart([0], [None if step else 0], {})
            else:
                envs.step(action, "Disabled")
        except RunError:  # Training will report it, if it gets there.
            return None
        try:
            with np.errstate(all="ignore"):
                if action is None:
                    observation, reward, terminated = (
                        env.reset(seed=None if step else 0)[0],
                        0.0,
                        False,
                    )
                else:
                    observation, reward, terminated = env.step(take(action, 0))[:3]
        except Exception as error:
            return f"at step {step}, only the interpreter raises {error!r}"
        found = encode(envs.entry.decode(b.observations))[0] if envs.entry.raw else b.observations
        expected = encode(observation)[0]
        for name, compiled, interpreted in (
            ("observation", found[0, : expected.shape[1]], expected[0]),
            ("reward", b.rewards[0], reward),
            ("terminated", b.terminated[0], terminated),
        ):
            if not np.allclose(compiled, interpreted, _TOLERANCE, _TOLERANCE, equal_nan=True):
                return f"at step {step}, its {name} is {compiled} and not {interpreted}"
        needs_reset = bool(envs.finished()[0])
    return None
