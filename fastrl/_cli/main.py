"""The entry point: runs a subcommand, and turns errors and signals into an exit status."""

import gc
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from fastrl._distributed.world import end_job, world
from fastrl._utils.errors import FastRLError, Signalled, log, suggest
from fastrl._utils.signals import STOP_SIGNALS, raising_on
from fastrl._version import __version__

_USAGE = """\
usage: fastrl COMMAND [OPTIONS]

Train and use reinforcement-learning agents.

commands:
  train    train an agent, as in: fastrl train --algo ppo --env LunarLander-v3
  tune     search an algorithm's settings with Optuna
  eval     evaluate a trained agent from a run folder or a checkpoint
  play     show a trained agent in a window, or record a video
  plot     plot the learning curves of runs
  compare  compare groups of runs, with confidence intervals
  export   export a trained agent as ONNX, C, .npz or .mat
  info     show the versions, kernels and devices of this installation

`fastrl COMMAND --help` describes a command and its flags."""
_COMMANDS = ("train", "tune", "eval", "play", "plot", "compare", "export", "info")


def _stop_signals() -> list[int]:
    """`nohup` makes the process ignore SIGHUP, and it must go on doing so."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and ignores_hangup)]


@contextmanager
def _quiet_on_broken_pipe() -> Iterator[None]:
    """Lets `fastrl train --help | head` end without a traceback, as other Unix commands do."""
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        yield
    finally:
        sys.stdout.flush()
        signal.signal(signal.SIGPIPE, before)


def _import_command(name: str) -> ModuleType:
    """Imports a subcommand's module, keeping the garbage collector away from torch's objects.

    The objects that importing torch creates never become garbage. Scanning them, during the import
    and again at exit, would take most of a second.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(f"fastrl._cli.{name}")
    gc.disable()
    try:
        return import_module(f"fastrl._cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _train(flags: Sequence[str]) -> None:
    from fastrl._cli.group_flags import is_for_group
    from fastrl._cli.mpi_launch import relaunch_for_workers
    from fastrl._cli.train_flags import read_train_flags

    comm = world()
    comm.join()
    with _quiet_on_broken_pipe():
        given = read_train_flags(flags, comm)
    if is_for_group(given, comm):
        _import_command("group").train_group(given, comm)
    else:
        given = relaunch_for_workers(given, comm)
        _import_command("train").train(given, comm)


def _dispatch(arguments: Sequence[str]) -> None:
    """Imports are delayed: torch takes seconds to load, and help and errors do not need it."""
    match arguments:
        case ["-h" | "--help", *_] | ["info", "-h" | "--help"]:
            print(_USAGE)
        case ["--version"]:
            print(f"fastrl {__version__}")
        case ["train", *flags]:
            _train(flags)
        case ["tune", *flags]:
            from fastrl._cli.tune_flags import read_tune_flags

            with _quiet_on_broken_pipe():
                given = read_tune_flags(flags)
            _import_command("tune").tune(given)
        case [("eval" | "play" | "plot" | "compare" | "export") as name, *flags]:
            from fastrl._cli.commands import COMMANDS

            with _quiet_on_broken_pipe():
                positional, settings = COMMANDS[name].read(name, flags)
            _import_command(name).run(positional, settings)
        case ["info"]:
            from fastrl._cli.info import print_info

            with _quiet_on_broken_pipe():
                print_info()
        case ["info", extra, *_]:
            raise FastRLError(f"info takes no arguments, not {extra}")
        case [command, *_]:
            hint = suggest(command, _COMMANDS) or f"; the commands are {', '.join(_COMMANDS)}"
            raise FastRLError(f"unknown command {command!r}{hint}")
        case _:
            raise FastRLError(f"no command given\n{_USAGE}")


def _log_failure(cause: BaseException) -> None:
    log.error("%s" if isinstance(cause, Signalled) else "error: %s", cause)


def _run(arguments: Sequence[str]) -> int:
    try:
        _dispatch(arguments)
    except (FastRLError, Signalled) as error:
        return end_job(error, _log_failure)
    return end_job(None, _log_failure)


def main(arguments: Sequence[str] | None = None) -> int:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("fastrl: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    try:
        with raising_on(_stop_signals()):
            return _run(sys.argv[1:] if arguments is None else arguments)
    finally:
        log.removeHandler(handler)
        log.propagate = True
