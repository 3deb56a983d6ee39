"""The worker process of a `WorkerPool`, and what a task may call while it runs there."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from enum import IntEnum
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from fastrl._utils.errors import FastRLError, RunError, Signalled, log
from fastrl._utils.signals import die_by, raising_on

# A terminal sends these to every process of a job. The parent alone decides what they mean.
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_TO_SAVE = 60

_connection: Connection | None = None
_sending = threading.Lock()


class Kind(IntEnum):
    """What a message to the parent holds."""

    WARNING, SENT, ASKED, DONE, FAILED = range(5)


def send(value: Any) -> None:
    """Gives the parent a `Sent` event, and does not wait."""
    _post(Kind.SENT, value)


def ask(value: Any) -> Any:
    """Gives the parent an `Asked` event, and returns its answer."""
    assert _connection is not None
    _post(Kind.ASKED, value)
    return pickle.loads(_connection.recv_bytes())


def as_fastrl_error(error: BaseException) -> FastRLError:
    """Returns an error that any process can unpickle. A foreign one keeps its traceback as text."""
    if isinstance(error, FastRLError):
        return (RunError if isinstance(error, RunError) else FastRLError)(str(error))
    summary = traceback.format_exception_only(error)[-1].strip()
    return RunError(f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()}")


def _post(kind: Kind, value: Any) -> None:
    assert _connection is not None, "only a task in a worker process has a parent to tell"
    message = cloudpickle.dumps((kind, value))
    try:
        with _sending:
            _connection.send_bytes(message)
    except OSError:
        pass  # The parent is gone, and `_watch_parent` is about to stop the task.


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _post(Kind.WARNING, record.getMessage())


def _watch_parent(parent: int) -> None:
    """Once the parent has died, this stops the task as the parent would have."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    main_thread = threading.main_thread().ident
    assert main_thread is not None
    signal.pthread_kill(main_thread, signal.SIGTERM)
    time.sleep(_SECONDS_TO_SAVE)
    os._exit(1)


def _run_tasks(connection: Connection) -> None:
    while True:
        try:
            call = connection.recv_bytes()
        except (EOFError, OSError):
            return
        _run_task(call)
        # An agent is a cycle of objects, whose buffers would otherwise last into later tasks.
        gc.collect()


def _run_task(call: bytes) -> None:
    try:
        function, arguments = pickle.loads(call)
        result = function(*arguments)
        sys.stdout.flush()  # An idle worker is killed without warning.
        _post(Kind.DONE, result)
    except (Exception, SystemExit) as error:
        _post(Kind.FAILED, as_fastrl_error(error))


def serve(descriptor: str, parent: str, preload: str) -> None:
    global _connection
    for number in TERMINAL_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINAL_SIGNALS)
    threading.Thread(target=_watch_parent, args=(int(parent),), daemon=True).start()
    _connection = Connection(int(descriptor))
    os.set_inheritable(int(descriptor), False)
    log.addHandler(_ToParent(logging.WARNING))
    log.propagate = False
    # The objects of torch's import never become garbage, and scanning them takes most of a second.
    gc.disable()
    for module in filter(None, preload.split(",")):
        import_module(module)
    gc.freeze()
    gc.enable()
    try:
        with raising_on([signal.SIGTERM]):
            _run_tasks(_connection)
    except Signalled as error:
        die_by(error.number)
