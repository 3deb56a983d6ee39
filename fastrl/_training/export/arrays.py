"""Weights, settings and metrics as plain arrays."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._training.callbacks import Report
from fastrl._training.checkpoint.format import cpu_copies
from fastrl._training.internals import AgentInternals
from fastrl._utils.optional import import_extra

_LONGEST_MATLAB_NAME = 63


def _as_array(value: Any) -> Array:
    """The array never has the dtype object, which would need pickle."""
    if value is None or isinstance(value, dict):
        return np.array("none" if value is None else json.dumps(value))
    return np.array(value)


def _sections(agent: AgentInternals, reports: Sequence[Report]) -> dict[str, dict[str, Array]]:
    record = agent.snapshot().record
    facts = {name: record[name] for name in ("algo", "env", "observation_space", "action_space")}
    facts["timesteps"] = agent.trainer.counters.timesteps
    weights = cpu_copies(agent.policy.state_dict().shared)
    metrics = dict.fromkeys(name for report in reports for name in report)
    return {
        "weights": {name: tensor.numpy() for name, tensor in weights.items()},
        "settings": {name: _as_array(v) for name, v in (facts | record["settings"]).items()},
        "metrics": {name: np.array([r.get(name) for r in reports], float) for name in metrics},
    }


def to_npz(agent: AgentInternals, reports: Sequence[Report]) -> bytes:
    sections = _sections(agent, reports).items()
    arrays: dict[str, Any] = {f"{s}/{name}": a for s, part in sections for name, a in part.items()}
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def _with_matlab_names(arrays: Mapping[str, Array]) -> dict[str, Array]:
    fields: dict[str, Array] = {}
    for name, array in arrays.items():
        plain = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", name, flags=re.ASCII))
        field, copy = plain[:_LONGEST_MATLAB_NAME], 1
        while field in fields:
            copy += 1
            field = f"{plain[: _LONGEST_MATLAB_NAME - 6]}_{copy}"
        fields[field] = array
    return fields


def to_mat(agent: AgentInternals, reports: Sequence[Report]) -> bytes:
    matlab = import_extra("scipy.io", "scipy", "export", "a .mat file")
    structs = {n: _with_matlab_names(part) for n, part in _sections(agent, reports).items() if part}
    content = io.BytesIO()
    matlab.savemat(content, structs, long_field_names=True, oned_as="column")
    return content.getvalue()
