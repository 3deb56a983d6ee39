"""The contents of a `.zip` that Stable-Baselines3 or sb3-contrib has saved.

Its member `data` is a JSON object with the model's attributes, where a value that JSON cannot hold
is a pickle in base64. `policy.pth` is the policy's `state_dict`.
"""

import base64
import io
import json
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrl._envs.spaces import Space
from fastrl._training.checkpoint.archive import ZIP_MAGIC, Archive, require_plausible
from fastrl._training.checkpoint.sb3.pickles import origin_of, to_plain, to_space, unpickle
from fastrl._utils.errors import FastRLError

_PICKLE = ":serialized:"
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_OPTIMIZERS = ("policy.optimizer", "actor.optimizer", "critic.optimizer", "ent_coef_optimizer")
# A file does not name its algorithm. That is the first of these whose attributes it has.
_SIGNATURES = {
    "trpo": ("cg_damping",),
    "ppo": ("gae_lambda", "n_epochs"),
    "a2c": ("gae_lambda",),
    "tqc": ("top_quantiles_to_drop_per_net",),
    "qrdqn": ("exploration_fraction", "n_quantiles"),
    "dqn": ("exploration_fraction",),
    "td3": ("target_policy_noise",),
    "sac": ("target_entropy", "target_update_interval"),
}


@dataclass
class SavedModel:
    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: Any
    """Tensors outside the policy, such as SAC's temperature."""
    optimizers: dict[str, Any]
    """The `state_dict` of each optimiser that the file has."""

    def value(self, name: str) -> Any:
        """An attribute of the model, or None. A pickled object comes back as a `StandIn`."""
        value = self.data.get(name)
        if not (isinstance(value, dict) and _PICKLE in value):
            return value
        try:
            return to_plain(unpickle(base64.b64decode(value[_PICKLE])))
        except ValueError as error:
            raise FastRLError(f"its {name} cannot be read: {error}") from None

    @cached_property
    def policy_kwargs(self) -> dict[str, Any]:
        return dict(self.value("policy_kwargs") or {})

    @cached_property
    def policy_class(self) -> str:
        return origin_of(self.value("policy_class"))

    @property
    def has_own_policy_class(self) -> bool:
        return not self.policy_class.startswith(_LIBRARIES)

    @cached_property
    def spaces(self) -> tuple[Space, Space]:
        """They are those that the policy saw, after any `VecFrameStack` and `VecTransposeImage`."""
        for name in ("observation_space", "action_space"):
            if name not in self.data:
                raise FastRLError(f"its data has no {name}")
        return to_space(self.value("observation_space")), to_space(self.value("action_space"))

    @cached_property
    def algo(self) -> str:
        found = (a for a, names in _SIGNATURES.items() if all(n in self.data for n in names))
        if (algo := next(found, None)) is None:
            raise FastRLError(
                f"it is a model of an algorithm that fastrl lacks, or its data is incomplete (its"
                f" policy is {self.policy_class})"
            )
        has_no_tricks = self.data.get("policy_delay") == 1 and not self.value("target_noise_clip")
        if algo == "td3" and has_no_tricks and self.policy_kwargs.get("n_critics") == 1:
            return "ddpg"
        return algo

    @property
    def is_recurrent(self) -> bool:
        return "lstm_actor.weight_ih_l0" in self.weights

    @property
    def is_maskable(self) -> bool:
        return "Maskable" in self.policy_class + origin_of(self.value("rollout_buffer_class"))


def _load_tensors(archive: Archive, name: str) -> Any:
    content, what = archive.read(name), f"the member {name} of {archive.path}"
    try:
        # This member is an archive in its turn, which torch would unpack at any size.
        if not content.startswith(ZIP_MAGIC):
            raise FastRLError(f"{what} is damaged, or is in the format of torch before 1.6")
        with zipfile.ZipFile(io.BytesIO(content)) as inner:
            require_plausible(what, sum(part.file_size for part in inner.infolist()), len(content))
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except FastRLError:
        raise
    except Exception:  # torch's message would advise loading the file unsafely.
        raise FastRLError(f"{what} is damaged, or holds something other than tensors") from None


def is_plain_tensor(value: Any) -> bool:
    """A tensor with strides of zero can claim any shape, without the bytes to go with it."""
    if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
        return False
    return value.nbytes <= value.untyped_storage().nbytes() and not value.is_complex()


def read_model(path: Path) -> SavedModel:
    with Archive(path) as archive:
        text = archive.read("data")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FastRLError(f"the member data of {path} is damaged: {error}") from None
        if not isinstance(data, dict):
            raise FastRLError(f"the member data of {path} is damaged: it is no JSON object")
        weights = _load_tensors(archive, "policy.pth")
        others = {
            name: _load_tensors(archive, f"{name}.pth")
            for name in ("pytorch_variables", *_OPTIMIZERS)
            if f"{name}.pth" in archive
        }
    is_table = isinstance(weights, dict) and all(isinstance(name, str) for name in weights)
    if not (is_table and all(map(is_plain_tensor, weights.values()))):
        raise FastRLError(f"the member policy.pth of {path} is damaged: it is no table of weights")
    return SavedModel(data, dict(weights), others.pop("pytorch_variables", {}), others)
