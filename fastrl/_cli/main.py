"""Picks the subcommand, and turns how it ends into an exit status."""

import gc
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import FrameType, ModuleType

from fastrl._distributed.world import end_job, world
from fastrl._utils.errors import FastRLError, Signalled, log, suggest
from fastrl._version import __version__

_USAGE = """\
usage: fastrl COMMAND [OPTIONS]

Reinforcement learning on a compiled core.

commands:
  train   train an agent: fastrl train --algo ppo --env LunarLander-v3
  eval    score a run or a checkpoint
  play    watch it in a window, or film it
  plot    draw the learning curves of runs
  export  write it as ONNX, .npz or .mat
  info    show the versions, kernels and devices of this installation

`fastrl COMMAND --help` lists its settings."""
_COMMANDS = ("train", "eval", "play", "plot", "export", "info")


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Signalled(number)


@contextmanager
def _ending_with_the_pipe() -> Iterator[None]:
    """`fastrl train --help | head` should end as quietly as any other command does."""
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        yield
    finally:
        sys.stdout.flush()
        signal.signal(signal.SIGPIPE, before)


def _command(name: str) -> ModuleType:
    """What torch makes as it loads is never garbage, and searching it for some, then and at exit,
    takes most of a second.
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
    from fastrl._cli.mpi_launch import with_its_workers
    from fastrl._cli.train_flags import read_train_flags

    comm = world()
    comm.join()
    with _ending_with_the_pipe():
        request = read_train_flags(flags, comm)
    request = with_its_workers(request, comm)
    _command("train").train(request, comm)


def _dispatch(arguments: Sequence[str]) -> None:
    """Imports as late as it can: torch takes seconds, and help and wrong flags do without it."""
    match arguments:
        case ["-h" | "--help", *_] | ["info", "-h" | "--help"]:
            print(_USAGE)
        case ["--version"]:
            print(f"fastrl {__version__}")
        case ["train", *flags]:
            _train(flags)
        case [("eval" | "play" | "plot" | "export") as name, *flags]:
            from fastrl._cli.commands import COMMANDS

            with _ending_with_the_pipe():
                operand, settings = COMMANDS[name].read(name, flags)
            _command(name).run(operand, settings)
        case ["info"]:
            from fastrl._cli.info import print_info

            with _ending_with_the_pipe():
                print_info()
        case ["info", extra, *_]:
            raise FastRLError(f"info takes no arguments, not {extra}")
        case [command, *_]:
            hint = suggest(command, _COMMANDS) or f"; the commands are {', '.join(_COMMANDS)}"
            raise FastRLError(f"unknown command {command!r}{hint}")
        case _:
            raise FastRLError(f"no command given\n{_USAGE}")


def _show(cause: BaseException) -> None:
    log.error("%s" if isinstance(cause, Signalled) else "error: %s", cause)


def main(arguments: Sequence[str] | None = None) -> int:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("fastrl: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    previous = {n: signal.signal(n, _interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except (FastRLError, Signalled) as error:
        return end_job(error, _show)
    else:
        return end_job(None, _show)
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
        log.removeHandler(handler)
        log.propagate = True
