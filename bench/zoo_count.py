"""Counts the entries of an installed RL Zoo that fastrl starts, and says why any other does not.

Each entry goes through `fastrl train --config`, with the Zoo's own file. Flags then shrink only
its sizes, so that an update or two take a moment. `pip install rl_zoo3` brings the files, and
mujoco, minigrid, ale-py and opencv-python-headless bring most of the environments.
"""

import argparse
import contextlib
import importlib
import importlib.util
import io
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from fastrl._cli.main import main as fastrl
from fastrl._config.files import read_table
from fastrl._envs.registry import find_spec, make_registered, resolve

FILES = ("ppo", "a2c", "trpo", "ppo_lstm", "ddpg", "td3", "sac", "tqc", "dqn", "qrdqn")
_OFF_POLICY = FILES[4:]
# The Zoo imports these, if it can, for the ids that they register.
_REGISTRARS = ("rl_zoo3.import_envs", "minigrid", "gymnasium_robotics")
_GAME_FOR_ATARI = "PongNoFrameskip-v4"
_COMMON = "--eval-episodes 0 --no-csv --keep-snapshots 0 --quiet --threads 1 --device cpu"
_SMALL_ON_POLICY = "--n-envs 2 --n-steps 8 --total-timesteps 32"
# HER replays only whole episodes, hence the time limit.
_SMALL_OFF_POLICY = (
    "--n-envs 1 --buffer-size 1000 --learning-starts 12 --train-freq 8 --gradient-steps 1"
    " --batch-size 8 --total-timesteps 32 --max-episode-steps 10 --no-save-replay"
)


def zoo_file(algo: str) -> Path:
    """Finding the package does not import it, so the files need none of its dependencies."""
    spec = importlib.util.find_spec("rl_zoo3")
    if spec is None or spec.origin is None:
        raise SystemExit("the RL Zoo is not installed: pip install rl_zoo3")
    return Path(spec.origin).parent / "hyperparams" / f"{algo}.yml"


def train_entry(algo: str, env_id: str, flags: str, run_dir: Path) -> str | None:
    """Trains from the Zoo's file, and returns the error if there is one."""
    arguments = ["train", "--algo", algo, "--env", env_id, "--config", str(zoo_file(algo))]
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            status = fastrl([*arguments, "--run-dir", str(run_dir), *flags.split()])
        except Exception as error:  # An environment's own exception must not end the count.
            return f"{type(error).__name__}: {error}"
    if status > 128:  # The command has caught a signal, such as that of Ctrl-C.
        raise SystemExit(status)
    last_line = messages.getvalue().strip().rpartition("\n")[2]
    return last_line.rpartition(".yml: ")[2].removeprefix("fastrl: error: ") if status else None


def _can_be_made(env_id: str) -> bool:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            make_registered(find_spec(resolve(env_id, {})), {}, None).close()
    except Exception:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="the Zoo's algorithms to count")
    warnings.simplefilter("ignore")
    for module in _REGISTRARS:
        try:
            importlib.import_module(module)
        except ImportError as error:
            print(f"without the environments of {module}: {error}")
    totals: Counter[str] = Counter()
    absent = set()
    for algo in parser.parse_args().files:
        counts: Counter[str] = Counter()
        flags = f"{_COMMON} {_SMALL_OFF_POLICY if algo in _OFF_POLICY else _SMALL_ON_POLICY}"
        for name in read_table(zoo_file(algo)):
            if name == "default":
                continue
            env_id = _GAME_FOR_ATARI if name == "atari" else name
            error = None
            if can_be_made := _can_be_made(env_id):
                with tempfile.TemporaryDirectory() as folder:
                    error = train_entry(algo, env_id, flags, Path(folder))
            # A wrapper's package is as much a part of the environment as the simulator is.
            if not can_be_made or "No module named" in (error or ""):
                absent.add(name)
                totals["absent"] += 1
                continue
            counts.update(made=1, started=error is None)
            if error is not None:
                print(f"  {algo} {name}: {error}")
        print(f"{algo}: {counts['started']} of {counts['made']} start", flush=True)
        totals.update(counts)
    print(f"{totals['absent']} entries have no environment here: {', '.join(sorted(absent))}")
    print(f"in all, {totals['started']} of {totals['made']} entries start")


if __name__ == "__main__":
    main()
