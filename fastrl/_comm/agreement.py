"""Refusing ranks that would fall out of step, or average unlike gradients."""

from collections.abc import Mapping
from typing import Any

from fastrl._comm.base import Communicator
from fastrl._comm.launch import SWITCH
from fastrl._errors import FastRLError


def require_agreement(comm: Communicator, facts: Mapping[str, Any]) -> None:
    roots = comm.broadcast(facts)
    for name in {**facts, **roots} if comm.rank else ():
        own, root = (side.get(name, "not given") for side in (facts, roots))
        if own != root:
            raise FastRLError(
                f"{name} is {own} here and {root} on rank 0, but the ranks train one agent. To"
                f" train one each, set {SWITCH}=0"
            )
