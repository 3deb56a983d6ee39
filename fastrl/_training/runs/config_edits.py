"""Finds what a user has changed in a run's `config.toml` since the checkpoint was saved."""

import contextlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastrl._config.fields import names_of, parse_settings, plain_settings
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._training.checkpoint.load import (
    FIXED_BY_TASK_SPEC,
    reading,
    recorded_settings,
    without_module,
)
from fastrl._training.runs.resume import ResumePoint
from fastrl._training.runs.run_dir import CONFIG, SUMMARY
from fastrl._utils.errors import FastRLError

CHOSEN_FOR_THE_MACHINE = ("device", "threads", "env_backend", "net_backend")
"""A config has what was chosen for these, where a record's settings may only say `auto`."""
# The stored weights depend on these settings, or the settings act only when a run starts.
_FIXED = (
    *("algo", "env", "preset", "ortho_init", "log_std_init", *FIXED_BY_TASK_SPEC),
    *("net_arch", "critic_net_arch", "shared_trunk", "activation", "std_mode", "n_critics"),
    *("frame_stack", "obs_differences", "rnn", "rnn_size", "rnn_for"),
    *("baseline", "critic_sees_actions", "actor_value_head", "atari_preprocessing"),
    *("n_quantiles", "dueling", "use_sde"),
    *("normalize_obs", "norm_obs_keys", "normalize_state", "normalize_reward", "normalize_value"),
    "clip_obs",
)


class Edit(NamedTuple):
    old: Any
    new: Any


def describe_edits(edits: Mapping[str, Edit]) -> str:
    return ", ".join(f"{name} from {old} to {new}" for name, (old, new) in edits.items())


def is_same(first: Any, second: Any) -> bool:
    """Compares as files would, where a tuple is a list, keys have no order, and NaN equals NaN."""

    def as_text(value: Any) -> str:
        return json.dumps(json.loads(json.dumps(value, default=str)), sort_keys=True)

    return as_text(first) == as_text(second)


def _chosen_values(run: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """What the run chose for its machine, as far as that is known."""
    if "run" in record:
        return dict(record["run"])
    # The first release kept these only in the summary, which spells a GPU in another way.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((run / SUMMARY).read_bytes())
        return {name: summary[name] for name in CHOSEN_FOR_THE_MACHINE if name != "device"}
    return {}


def find_edits(run: Path, config: Mapping[str, Any], point: ResumePoint) -> dict[str, Edit]:
    """Returns the edits to the algorithm, the environment and the agent's settings.

    The run's own settings, such as `eval_freq`, are in no checkpoint and always follow the config.
    """
    record = point.snapshot.record
    with reading(point.file):
        algo, env = record["algo"], record["env"]
        schema = ALGORITHM_SETTINGS[algo]
        stored = schema(**recorded_settings(record))
        chosen = _chosen_values(run, record)
    task = {name: value for name, value in config.items() if name in names_of(TaskSettings)}
    if (new_algo := TaskSettings(**parse_settings(task, TaskSettings)).algo) != algo:
        return {"algo": Edit(algo, new_algo)}
    edits = {}
    if env is not None and without_module(env) != without_module(config.get("env")):
        edits["env"] = Edit(env, config.get("env"))

    of_the_run = (*names_of(TaskSettings), *names_of(RunSettings))
    try:
        now = parse_for(algo, {n: value for n, value in config.items() if n not in of_the_run})
    except FastRLError as error:
        raise FastRLError(f"{run / CONFIG}: {error}") from None
    before = {name: v for name, v in vars(stored).items() if name not in CHOSEN_FOR_THE_MACHINE}
    if env is None:  # Then the record may lack keyword arguments that are not JSON values.
        del before["env_kwargs"]
    defaults = plain_settings(schema())
    for name in before:
        is_deleted = name in record["settings"] and name not in now
        if is_deleted and not is_same(record["settings"][name], defaults[name]):
            raise FastRLError(
                f"{run / CONFIG} no longer sets {name}, which was {record['settings'][name]}: put"
                " it back, with the value to go on with"
            )
    before |= stored.resolved() | chosen
    for name, value in now.items():
        if name in before and not is_same(before[name], value):
            edits[name] = Edit(before[name], value)
    return edits


def cannot_apply(run: Path, edits: Mapping[str, Edit], cause: object) -> FastRLError:
    return FastRLError(
        f"{run / CONFIG} changes {describe_edits(edits)}, but {cause}: undo the edit, or start a"
        f" new run from its weights with --init-from {shlex.quote(str(run))}"
    )


def require_applicable(run: Path, edits: Mapping[str, Edit]) -> None:
    fixed = {name: edit for name, edit in edits.items() if name in _FIXED}
    # SAC's `auto_0.1` only says where the learned temperature starts.
    if "ent_coef" in edits and all(str(value).startswith("auto") for value in edits["ent_coef"]):
        fixed["ent_coef"] = edits["ent_coef"]
    if fixed:
        raise cannot_apply(run, fixed, "that is settled when a run starts")
