"""Code that cannot be compiled, or that fails as it runs, is reported with the user's line."""

import numpy as np
import pytest

import fastrl
from fastrl import FastRLError

from support.compiled_envs import Slider

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_cache")]
TABLE = np.zeros(3)


def entry_of(table, index):
    return table[index]


class Faulty(Slider):
    fault: int = 0
    count: int

    def reset_state(self, rng):
        if self.fault == 5:
            self.x = TABLE[self.count]

    def step_state(self, action, rng):
        self.count += 1
        far = 10**8 if self.count > 5 else 0
        if self.fault == 0:
            self.x = entry_of(TABLE, far)
        elif self.fault == 1:
            self.x = TABLE.flat[-far]
        elif self.fault == 2:
            self.count += far / 3
        elif self.fault == 3:
            self.count += far * far * far
        elif self.fault == 4:
            self.x = rng.poisson(-far)
        return 0.0, False


@pytest.mark.parametrize("settings", [{}, {"frame_stack": 2}, {"net_backend": "torch"}], ids=str)
@pytest.mark.parametrize(
    ("fault", "message", "line"),
    [
        (0, "step: IndexError: index 100000000 is out of bounds", "return table[index]"),
        (1, "IndexError", "TABLE.flat[-far]"),
        (2, "holds 64-bit integers", "far / 3"),
        (3, "must fit in 64 bits", "far * far * far"),
        (4, "lam < 0", "rng.poisson(-far)"),
        (5, "reset: IndexError", "TABLE[self.count]"),
    ],
)
def test_a_failure_shows_its_line(fault, message, line, settings):
    agent = fastrl.PPO(Faulty, env_kwargs={"fault": fault}, n_envs=2, n_steps=32, **settings)
    with pytest.raises(FastRLError, match=message) as caught:
        agent.learn(64)
    assert line in str(caught.value) and __file__ in str(caught.value)
    assert isinstance(caught.value, IndexError) == ("IndexError" in message)


def unknown_function(self, rng):
    self.x = len(str.split("a b", maxsplit=object()))


def global_generator(self, rng):
    self.x = np.random.rand()


def no_annotation(self, rng):
    self.y = 1


def generator_expression(self, rng):
    self.x = sum(x for x in TABLE)


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        (unknown_function, "cannot be compiled"),
        (global_generator, "only what `rng` draws"),
        (no_annotation, "self.y is not a field"),
        (generator_expression, "list comprehension"),
    ],
)
def test_what_does_not_compile_shows_its_line(helper, message):
    class Env(Slider):
        def step_state(self, action, rng):
            helper(self, rng)
            return 0.0, False

        def reset_state(self, rng):
            pass

    with pytest.raises(FastRLError, match=message) as caught:
        fastrl.PPO(Env)
    assert f'"{__file__}", line {helper.__code__.co_firstlineno + 1},' in str(caught.value)


def test_a_difference_from_the_interpreter_is_reported(caplog):
    class Env(Slider):
        def observe(self):
            return np.int8(100) + np.int8(100)  # NumPy wraps around, and Numba does not.

    with np.errstate(over="ignore"):
        fastrl.envs.make(Env)
    (message,) = caplog.messages
    assert "its observation is [200.] and not [-56.]" in message
