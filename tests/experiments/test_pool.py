"""The pool of worker processes. Its tasks here load no torch, so that workers start quickly."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fastrl import FastRLError
from fastrl._experiments import worker
from fastrl._experiments.pool import Asked, Done, Failed, Sent, WorkerPool
from fastrl._utils.errors import RunError, log


def test_tasks_share_the_workers_and_survive_each_others_failures(caplog):
    def task(number):
        log.warning("said by every task")
        if number == 1:
            raise FastRLError("bad input")
        if number == 2:
            raise KeyError("a bug")
        if number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 4:
            sys.exit(3)
        return os.getpid()

    with WorkerPool(2) as pool:
        for number in range(12):
            pool.submit(number, task, number)
        events = list(pool.events())
    errors = {event.key: event.error for event in events if isinstance(event, Failed)}
    pids = {event.key: event.value for event in events if isinstance(event, Done)}
    assert sorted(errors) == [1, 2, 3, 4] and len(pids) == 8
    assert len(set(pids.values())) <= 3, "only the killed worker is replaced"
    assert type(errors[1]) is FastRLError and str(errors[1]) == "bad input"
    assert type(errors[2]) is RunError and str(errors[2]).startswith("KeyError: 'a bug'\nTraceback")
    assert str(errors[3]) == "its worker process was killed by SIGKILL"
    assert str(errors[4]).startswith("SystemExit: 3")
    assert caplog.messages == ["said by every task"]
    for pid in pids.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_task_talks_to_the_parent_and_can_be_pinned():
    def task():
        worker.send("hello")
        return worker.ask(20) + 1, os.getpid()

    seen, pids = [], set()
    with WorkerPool(2) as pool:
        for key in "ab":
            pool.submit(key, task, worker=1)
        for event in pool.events():
            if isinstance(event, Asked):
                pool.answer(event.key, 2 * event.value)
            elif isinstance(event, Sent):
                seen.append(tuple(event))
            else:
                seen.append((event.key, event.value[0]))
                pids.add(event.value[1])
    assert seen == [("a", "hello"), ("a", 41), ("b", "hello"), ("b", 41)] and len(pids) == 1


_PARENT = """
import os, pathlib, sys, time
from fastrl._experiments import pool, worker

def task(path):
    try:
        worker.send(None)
        time.sleep(100)
    except KeyboardInterrupt as error:
        pathlib.Path(path).write_text(str(error))
        raise

with pool.WorkerPool(2) as workers:
    workers.submit(0, task, sys.argv[1])
    for event in workers.events():
        print("running", flush=True)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_task_gets_to_save_and_no_worker_outlives_the_parent(tmp_path, number):
    saved, started = tmp_path / "saved", time.monotonic()
    command = [sys.executable, "-c", _PARENT, str(saved)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert parent.stdout.readline() == b"running\n"
        parent.send_signal(number)
        parent.stdout.read()  # The workers hold this pipe too, so it ends when all have.
    assert saved.read_text() == "stopped by SIGTERM" and time.monotonic() - started < 50
