"""Two hosts, made of network namespaces that a cable joins, with nothing but TCP between them."""

import os
import shutil
import subprocess

import pytest

from support import scenarios
from support.launchers import Launcher, mpich, run_scenarios
from support.scenarios import assert_as_one
from support.toy_envs import same_tensors

pytestmark = pytest.mark.mpi

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Stands in for ssh: the launcher calls it with options, a host and a command.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}"${{host##*.}}" unshare --uts sh -c "hostname $host; exec $*"
"""


def ip(arguments):
    return subprocess.run(["ip", *arguments.split()], capture_output=True, text=True)


@pytest.fixture
def hosts():
    """The prefix of their names. Host N has the address that ends in N."""
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("making network namespaces needs iproute2 and unshare")
    prefix = f"fastrl-test-{os.getpid()}-"
    steps = [f"netns add {prefix}{n}" for n in (1, 2)]
    steps.append(f"link add cable netns {prefix}1 type veth peer name cable netns {prefix}2")
    for number, address in enumerate(ADDRESSES, 1):
        inside = (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up")
        steps += [f"-n {prefix}{number} {step}" for step in inside]
    try:
        for step in steps:
            if (result := ip(step)).returncode:
                pytest.skip(f"this system makes no network namespaces: {result.stderr}")
        yield prefix
    finally:
        for number in (1, 2):
            ip(f"netns delete {prefix}{number}")


def test_two_hosts_equal_one_process(hosts, tmp_path):
    shell = tmp_path / "remote-shell"
    shell.write_text(REMOTE_SHELL.format(prefix=hosts))
    shell.chmod(0o755)
    options = ["-launcher", "ssh", "-launcher-exec", str(shell), "-localhost", ADDRESSES[0]]
    command = ["ip", "netns", "exec", f"{hosts}1", *mpich().command, *options]
    over_tcp = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "cable"}
    launcher = Launcher([*command, "-hosts", ",".join(ADDRESSES)], over_tcp)
    job = run_scenarios(launcher, 2, tmp_path, "as_one", "resuming", "host")

    for case, alone in scenarios.as_one().items():
        assert_as_one([results[case] for results in job["as_one"]], alone)
    assert all(same_tensors(job["resuming"][0][0], t) for rank in job["resuming"] for t in rank)
    for local_ranks, bytes_received in job["host"]:
        assert local_ranks == 1 and bytes_received["cable"] > 100_000
