"""The modules that a run's config may have imported, and those that it may not."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastrl._training.checkpoint.format import read_checkpoint

from support.commands import COMMAND, fastrl_command, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
COMMANDS = [
    "eval {run} --episodes 1",
    "train --resume {run}",
    "train --init-from {run} --eval-episodes 0 --run-dir {new}",
    "train --config {run}/config.toml --run-dir {new}",
    "train --resume {run} --config {run}/config.toml",
]
each_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports") / "run"
    flags = "--env CartPole-v1 --n-envs 1 --n-steps 8 --batch-size 8 --n-epochs 1 --net-arch 4"
    assert train(f"{flags} --total-timesteps 8 --eval-episodes 0 --run-dir {folder}") == 0
    return folder


@pytest.fixture(autouse=True)
def _downloaded(original, scratch_folder):
    shutil.copytree(original, "downloads/shared_run")
    yield
    for name in list(sys.modules):
        if name.split(".")[0] in ("downloads", "shared_run", "my_envs"):
            del sys.modules[name]


def name_module(module, file):
    """Makes the run name `module`. Returns a file that appears if `file` is ever imported."""
    mark, run = Path("imported").resolve(), Path("downloads/shared_run")
    Path(file).write_text(f"open({str(mark)!r}, 'w').close()")
    config, last = run / "config.toml", run / "checkpoints/last.safetensors"
    config.write_text(config.read_text().replace("CartPole-v1", f"{module}:CartPole-v1"))
    snapshot = read_checkpoint(last)
    snapshot.record["env"] = f"{module}:CartPole-v1"
    snapshot.save(last)
    return mark


@each_command
@pytest.mark.parametrize(
    ("folder", "run", "module", "file"),
    [
        ("downloads/shared_run", ".", "my_envs", "my_envs.py"),
        ("downloads/shared_run/checkpoints", "..", "my_envs", "checkpoints/my_envs.py"),
        ("downloads", "shared_run", "shared_run", "__init__.py"),
        (".", "downloads/shared_run", "downloads.shared_run.my_envs", "my_envs.py"),
    ],
)
def test_a_module_inside_the_run_is_refused(
    command, folder, run, module, file, tmp_path, monkeypatch, capsys
):
    mark = name_module(module, f"downloads/shared_run/{file}")
    monkeypatch.chdir(folder)
    line = refusal(command.format(run=run, new=tmp_path / "new"), capsys)
    assert "inside the run folder" in line and f"pass --env {module}:CartPole-v1" in line
    assert not mark.exists()


def test_a_link_or_the_search_path_does_not_hide_the_run(capsys):
    mark = name_module("my_envs", "downloads/shared_run/my_envs.py")
    Path("my_envs.py").symlink_to("downloads/shared_run/my_envs.py")
    assert "inside the run folder" in refusal("eval downloads/shared_run", capsys)
    sys.path.insert(0, str(Path("downloads/shared_run").resolve()))
    assert "inside the run folder" in refusal("eval downloads/shared_run", capsys)
    assert not mark.exists()


@each_command
def test_the_command_line_may_name_it(command, tmp_path, monkeypatch, capsys):
    mark = name_module("my_envs", "downloads/shared_run/my_envs.py")
    monkeypatch.chdir("downloads/shared_run")
    command = command.format(run=".", new=tmp_path / "new")
    assert fastrl_command(f"{command} --env my_envs:CartPole-v1") == 0
    assert mark.exists() and "importing" not in capsys.readouterr().err


@each_command
def test_a_module_outside_the_run_is_imported_aloud(command, capsys):
    mark = name_module("my_envs", "my_envs.py")
    Path("config.toml").write_text("# A project's own file makes no run folder.")
    assert fastrl_command(command.format(run="downloads/shared_run", new="new")) == 0
    line = "importing my_envs, which downloads/shared_run/config.toml names"
    assert mark.exists() and capsys.readouterr().err.count(line) == 1


def test_an_installed_module_does_not_open_the_working_directory_to_imports(monkeypatch):
    name_module("json", "unused.py")
    monkeypatch.chdir("downloads")
    assert fastrl_command("eval shared_run --episodes 1") == 0
    assert str(Path.cwd()) not in sys.path


@pytest.mark.slow
def test_python_m_takes_no_library_from_a_run():
    mark = name_module("my_envs", "downloads/shared_run/yaml.py")
    command = [*COMMAND, "train", "--help"]
    subprocess.run(command, cwd="downloads/shared_run", capture_output=True, check=True)
    assert not mark.exists()
