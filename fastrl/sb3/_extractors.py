"""Makes the features extractor that `policy_kwargs` ask for, as an agent's `encoder`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fastrl._envs.spaces import Space
from fastrl._models.modules.init import HIDDEN_GAIN
from fastrl._training.checkpoint.sb3.extractor import as_encoder
from fastrl._training.checkpoint.sb3.inputs import is_sb3_image
from fastrl._utils.errors import FastRLError
from fastrl.sb3._envs import images_of
from fastrl.sb3._library import imported, is_theirs

EXTRACTOR_KEYS = ("features_extractor_class", "features_extractor_kwargs", "normalize_images")
_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""The channels, the kernel and the stride of each convolution of Mnih et al. 2015."""
_NATURE_FEATURES, _SMALLEST_SIDE = 512, 36


class FlattenExtractor(nn.Flatten):
    def __init__(self, observation_space: Space) -> None:
        super().__init__()


class NatureCNN(nn.Module):
    def __init__(
        self,
        observation_space: Space,
        features_dim: int = _NATURE_FEATURES,
        normalized_image: bool = False,
    ) -> None:
        super().__init__()
        shape = observation_space.shape or ()
        is_fit = len(shape) == 3 and min(shape[1:]) >= _SMALLEST_SIDE
        if not (is_fit and (normalized_image or is_sb3_image(observation_space))):
            raise FastRLError(
                f"NatureCNN needs uint8 images of at least {_SMALLEST_SIDE} x {_SMALLEST_SIDE},"
                f" or other ones with normalize_images=False, not {observation_space}"
            )
        (channels, *sides), self.cnn = shape, nn.Sequential()
        for outputs, kernel, stride in _NATURE_LAYERS:
            self.cnn.extend([nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()])
            channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
        self.cnn.append(nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * math.prod(sides), features_dim), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.linear(self.cnn(images))
        return features


class CombinedExtractor(nn.Module):
    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
    ) -> None:
        super().__init__()
        self.extractors = nn.ModuleDict()
        for key, part in observation_space.items():
            if is_sb3_image(part) or (normalized_image and len(part.shape or ()) == 3):
                self.extractors[key] = NatureCNN(part, cnn_output_dim, normalized_image)
            else:
                self.extractors[key] = nn.Flatten()

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([part(observations[key]) for key, part in self.extractors.items()], 1)


_BY_POLICY = {"Mlp": FlattenExtractor, "Cnn": NatureCNN, "MultiInput": CombinedExtractor}
_STANDARD = {kind.__name__: kind for kind in _BY_POLICY.values()}


class ExtractorChoice(NamedTuple):
    kind: Any
    kwargs: dict[str, Any]
    normalize_images: bool

    @classmethod
    def of(cls, policy_kind: str, policy_kwargs: Mapping[str, Any]) -> "ExtractorChoice":
        """`policy_kind` is `Mlp`, `Cnn` or `MultiInput`."""
        kind = policy_kwargs.get("features_extractor_class") or _BY_POLICY[policy_kind]
        if is_theirs(kind):
            kind = _STANDARD.get(kind.__name__, kind)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise FastRLError(
                f"features_extractor_class must be a subclass of torch.nn.Module, not {kind!r}"
            )
        kwargs = dict(policy_kwargs.get("features_extractor_kwargs") or {})
        normalize_images = bool(policy_kwargs.get("normalize_images", True))
        if kind in (NatureCNN, CombinedExtractor) and not normalize_images:
            kwargs["normalized_image"] = True
        return cls(kind, kwargs, normalize_images)

    @property
    def has_weights(self) -> bool:
        return self.kind is not FlattenExtractor

    def is_builtin_cnn(self, space: Space) -> bool:
        """Whether the agent's own CNN, which is faster, is this very network."""
        shape = images_of(space).get(None)
        is_standard = self.kind is NatureCNN and self.kwargs in ({}, {"features_dim": 512})
        return is_standard and shape is not None and shape[0] < _SMALLEST_SIDE <= min(shape[1:])

    def make(self, space: Space, *, orthogonal: bool = False) -> nn.Module | None:
        """Returns None if the agent needs no module to do what the extractor does."""
        only_flattens = self.kind in (FlattenExtractor, CombinedExtractor) and not self.kwargs
        if self.is_builtin_cnn(space) or (only_flattens and not images_of(space)):
            return None
        try:
            extractor: nn.Module = self.kind(space, **self.kwargs)
        except TypeError as error:
            raise FastRLError(
                f"{self.kind.__name__} cannot be made from the observation space and"
                f" features_extractor_kwargs: {error}"
            ) from error
        if orthogonal:
            for layer in extractor.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    nn.init.orthogonal_(layer.weight, HIDDEN_GAIN)
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
        return as_encoder(extractor, space, normalize_images=self.normalize_images)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def find_extractor(name: str) -> type | None:
    """Looks for `module:Class` among the features extractors that this process has defined.

    Nothing is imported. The class may have moved to another module, as it does out of `__main__`.
    """
    module, _, class_name = name.partition(":")
    if class_name in _STANDARD and module.startswith(("stable_baselines3.", "fastrl.")):
        return _STANDARD[class_name]
    library = imported("torch_layers")
    defined = [] if library is None else _subclasses(library.BaseFeaturesExtractor)
    named = [kind for kind in defined if kind.__name__ == class_name.rpartition(".")[2]]
    # A notebook may have defined the class several times, and the last one counts.
    named.sort(key=lambda kind: f"{kind.__module__}:{kind.__qualname__}" == name)
    return named[-1] if named else None
