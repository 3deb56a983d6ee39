import re
import subprocess
from pathlib import Path

import pytest

from fastrl._config.fields import names_of
from fastrl._config.group import GroupSettings
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.run import RunSettings, TaskSettings

from support.commands import COMMAND, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")


@pytest.fixture
def help_of(capsys, monkeypatch):
    """Returns what `fastrl train` prints for some flags, on a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def read(flags):
        with pytest.raises(SystemExit) as caught:
            train(flags)
        assert caught.value.code == 0
        return capsys.readouterr().out

    return read


def settings_in(text):
    return {flag.replace("-", "_") for flag in re.findall(r"^. --([\w-]+)", text, re.MULTILINE)}


def unwrapped(text):
    return " ".join(text.replace("│", " ").split())


def test_plain_help_is_short_and_says_how_to_see_every_flag(help_of):
    text = help_of("--help")
    lines = text.splitlines()
    assert len(lines) <= 80 and "`fastrl train --algo NAME --help` lists every flag" in lines[-1]
    assert {"algo", "env", "config", "total_timesteps", "resume", "gamma"} <= settings_in(text)
    assert "gae_lambda" not in settings_in(text)
    assert help_of("--env CartPole-v1 -h") == help_of("--algo --help") == text


@pytest.mark.parametrize("algo", ALGORITHM_SETTINGS)
def test_an_algorithms_help_lists_exactly_its_settings(algo, help_of):
    text = help_of(f"--algo {algo} --help")
    schemas = (TaskSettings, GroupSettings, RunSettings, ALGORITHM_SETTINGS[algo])
    assert settings_in(text) == {"config", *(n for schema in schemas for n in names_of(schema))}
    assert not re.search(rf"\[({'|'.join(ALGORITHM_SETTINGS)})\b", text)
    assert "only the common flags" not in text


@pytest.mark.parametrize(
    ("algo", "phrase"),
    [
        ("ppo", "bias for variance. (default: 0.95)"),
        ("a2c", "bias for variance. (default: 1.0)"),
        ("trpo", "--learning-rate COEF The critic's learning rate."),
        ("sac", "--ent-coef COEF|auto[_START] SAC's temperature"),
    ],
)
def test_an_algorithms_help_has_its_own_texts_and_defaults(algo, phrase, help_of):
    assert phrase in unwrapped(help_of(f"--algo {algo} --help"))


@pytest.mark.parametrize(
    "flags", ["--help --algo sac", "--algo=sac -h", "-h --algo SAC", "--algo td3 --algo sac -h"]
)
def test_the_algorithm_can_be_named_in_any_way(flags, help_of):
    assert help_of(flags) == help_of("--algo sac --help")


def test_help_for_an_unknown_algorithm_is_an_error(capsys):
    assert "algo must be one of ppo" in refusal("train --algo nonesuch --help", capsys)


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("", "export"),
        ("train", "--total-timesteps"),
        ("train --algo ppo", "--gae-lambda"),
        ("eval", "--json"),
        ("play", "--video"),
        ("plot", "-o"),
        ("compare", "--threshold"),
        ("tune", "--trials"),
        ("export", "--format"),
    ],
)
def test_help_needs_no_torch(command, word):
    Path("torch.py").write_text("raise ImportError")
    done = subprocess.run(
        [*COMMAND, *command.split(), "--help"], capture_output=True, text=True, check=True
    )
    assert word in done.stdout


def test_an_algorithms_help_does_not_call_another_algorithm_the_default(help_of):
    assert "to train with. (chosen: sac)" in unwrapped(help_of("--algo sac --help"))
    assert "to train with. (default: ppo)" in unwrapped(help_of("--help"))
