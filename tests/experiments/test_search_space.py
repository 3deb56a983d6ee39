"""Search spaces: the built-in ones, and those in files."""

from pathlib import Path

import pytest

from fastrl import FastRLError
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._experiments.search.builtin_spaces import BUILTIN_SPACES, builtin_space
from fastrl._experiments.search.space import parse_space, read_space

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.usefixtures("scratch_folder")


def draws(space, count):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    trials = [study.ask() for _ in range(count)]
    return [{name: own.suggest(trial, name) for name, own in space.items()} for trial in trials]


def values_of(name, given):
    return [drawn[name] for drawn in draws(parse_space("ppo", {name: given}), 60)]


@pytest.mark.parametrize("algo", ALGORITHM_SETTINGS)
def test_every_algorithm_accepts_the_draws_from_its_built_in_space(algo):
    drawn = draws(parse_space(algo, BUILTIN_SPACES[algo]), 20)
    settings = [ALGORITHM_SETTINGS[algo](**parse_for(algo, values)) for values in drawn]
    for name in BUILTIN_SPACES[algo]:
        assert len({getattr(own, name) for own in settings}) > 1
        assert name not in settings[0].unused(continuous=True)


@pytest.mark.parametrize(
    ("given", "most_steps"),
    [
        ({"total_timesteps": 204_800}, 256),
        ({"total_timesteps": 51_200}, 64),
        ({"total_timesteps": 51_200, "n_envs": 4}, 256),
        ({"total_timesteps": 100}, 32),
        ({"total_episodes": 100}, 256),
    ],
)
def test_a_short_budget_gets_short_rollouts(given, most_steps):
    assert builtin_space("ppo", given, given)["n_steps"]["high"] == most_steps


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("n_epochs", {"low": 2, "high": 4.0}, [2, 3, 4]),
        ("n_epochs", {"low": 2, "high": 8, "step": 3}, [2, 5, 8]),
        ("clip_range", {"low": 0.1, "high": 0.3, "step": 0.1}, [0.1, 0.2, 0.3]),
        ("n_steps", {"low": 16, "high": 64, "power_of_two": True}, [16, 32, 64]),
        ("net_arch", [[8], [16, 16], "4 4"], [[8], [16, 16], [4, 4]]),
        ("target_kl", {"choices": ["none", "lin_0.1", "1e-2"]}, [None, "lin_0.1", 0.01]),
        ("gamma", 0.9, [0.9]),
    ],
)
def test_a_dimension_gives_exactly_its_values(name, given, expected):
    assert {*map(repr, values_of(name, given))} == {*map(repr, expected)}


def test_scales_spread_the_values_over_their_orders_of_magnitude():
    rates = values_of("learning_rate", {"low": 1e-6, "high": 1, "log": True, "decay": True})
    assert 20 < sum(float(rate.removeprefix("lin_")) < 1e-3 for rate in rates) < 40
    assert all(rate.startswith("lin_") for rate in rates)
    gammas = values_of("gamma", {"low": 0.9, "high": 0.999, "near_one": True})
    assert 20 < sum(gamma > 0.99 for gamma in gammas) < 40
    assert min(gammas) >= 0.9 and max(gammas) <= 0.999
    assert len(set(values_of("gamma", {"low": 0.998, "high": 0.9999}))) == 60
    assert len(set(values_of("vf_coef", {"low": 0, "high": 1}))) > 50


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("space.toml", "learning-rate = {low = 1e-4, high = 1e-2, log = true}\nn_epochs = [2, 4]"),
        ("space.yaml", "Learning_Rate: {Low: 1e-4, high: 0.01, log: yes}\nn_epochs: [2, 4]"),
        ("s.json", '{"learning_rate": {"low": "1e-4", "high": 0.01, "log": 1}, "n_epochs": [2,4]}'),
    ],
)
def test_a_file_may_be_toml_yaml_or_json(name, text):
    Path(name).write_text(text)
    found = {key: str(own) for key, own in read_space("ppo", Path(name)).items()}
    assert found == {"learning_rate": "0.0001 to 0.01, log", "n_epochs": "2 or 4"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lerning_rate = [1]", "did you mean learning_rate"),
        ("tau = [0.1]", "ppo has no setting tau"),
        ("seed = [1, 2]", "cannot be searched"),
        ("gamma = []", "is empty"),
        ("gamma = [0.9, 2]", "gamma must be"),
        ("gamma = {low = 0.5, high = 2}", "gamma must be"),
        ("gamma = {min = 0.5, max = 1}", "needs either low and high"),
        ("gamma = {low = 0.9, high = 0.5}", "is above high"),
        ("gamma = {low = 0.5, high = nan}", "high must be a finite number"),
        ("gamma = {low = 0.5, high = 1, lgo = true}", "unknown setting 'lgo'"),
        ("gamma = {low = 0, high = 1, log = true}", "log needs a low above 0"),
        ("gamma = {low = 0.5, high = 1, near_one = true}", "high below 1"),
        ("gamma = {low = 0.5, high = 1, step = 0.3}", "do not lead from"),
        ("gamma = {low = 0.5, high = 1, step = 0.1, log = true}", "log and step cannot"),
        ("gamma = {choices = [0.5], low = 0}", "takes no other key"),
        ("n_epochs = {low = 1.5, high = 4}", "must be a whole number"),
        ("n_epochs = {low = 1, high = 4, step = 0.5}", "do not lead from"),
        ("n_epochs = {low = 1, high = 4, decay = true}", "must be a whole number"),
        ("n_steps = {low = 10, high = 64, power_of_two = true}", "must be powers of two"),
        ("normalize_obs = {low = 0, high = 1}", "give a list of choices"),
        ("net_arch = [64, 64]", "each choice is a list of layer sizes"),
        ("env_kwargs = [{day = 2020-01-01}]", "must be plain data"),
    ],
)
def test_a_wrong_space_is_refused_with_its_file_and_setting(line, message):
    Path("space.toml").write_text(line)
    with pytest.raises(FastRLError, match=f"^space.toml, {line.split()[0]}: .*{message}"):
        read_space("ppo", Path("space.toml"))
