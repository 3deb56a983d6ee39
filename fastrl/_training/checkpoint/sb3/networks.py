"""Works out a saved model's networks from the names and the shapes of its weights."""

from functools import cached_property
from typing import Any, NamedTuple

from gymnasium import spaces

from fastrl._envs.spaces.observations import is_image
from fastrl._envs.spaces.trees import Path, leaves
from fastrl._models.modules.mlp import ACTIVATIONS
from fastrl._training.checkpoint.sb3.model import SavedModel
from fastrl._training.checkpoint.sb3.pickles import name_of, origin_of
from fastrl._utils.errors import FastRLError, log

CNN_FEATURES = 512
"""The width of the last layer of fastrl's CNN."""
_ACTIVATION_NAMES = {f"{c.__module__}.{c.__name__}": name for name, c in ACTIVATIONS.items()}
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]
_Q_NETWORKS = {"dqn": "q_net", "qrdqn": "quantile_net"}


class Stream(NamedTuple):
    """An actor or a critic, by the names of its tensors in the model."""

    extractor: str
    """What the names of its features extractor's tensors begin with."""
    layers: list[str]
    """Its linear layers, with the head last."""


class Networks:
    def __init__(self, model: SavedModel) -> None:
        self.model, algo = model, model.algo
        self.is_on_policy = algo in ("ppo", "a2c", "trpo")
        self.critics: list[Stream] = []
        if self.is_on_policy:
            shared = self._numbered("mlp_extractor.shared_net")  # Version 1.8 removed these.
            actor = [*shared, *self._numbered("mlp_extractor.policy_net"), "action_net"]
            critic = [*shared, *self._numbered("mlp_extractor.value_net"), "value_net"]
            self.actor = Stream("features_extractor.", actor)
            extractor = "features_extractor." if self.shares_extractor else "vf_features_extractor."
            self.critics.append(Stream(extractor, critic))
        elif name := _Q_NETWORKS.get(algo):
            self.actor = Stream(f"{name}.features_extractor.", self._numbered(f"{name}.{name}"))
        else:
            head = self._numbered("actor.mu") or ["actor.mu"]
            self.actor = Stream(
                "actor.features_extractor.", self._numbered("actor.latent_pi") + head
            )
            while layers := self._numbered(f"critic.qf{len(self.critics)}"):
                self.critics.append(Stream("critic.features_extractor.", layers))
        if not self.actor.layers or not (self.critics or algo in _Q_NETWORKS):
            raise FastRLError(f"its weights are not those of {algo}'s networks")

    def _numbered(self, sequential: str) -> list[str]:
        """The linear layers of an `nn.Sequential` in which they alternate with activations."""
        layers: list[str] = []
        while f"{sequential}.{2 * len(layers)}.weight" in self.model.weights:
            layers.append(f"{sequential}.{2 * len(layers)}")
        return layers

    def _shape(self, name: str) -> tuple[int, int]:
        if name not in self.model.weights or self.model.weights[name].ndim != 2:
            raise FastRLError(f"it lacks the matrix of weights {name}")
        rows, columns = self.model.weights[name].shape
        return rows, columns

    def _sizes(self, stream: Stream) -> list[int]:
        return [self._shape(f"{layer}.weight")[0] for layer in stream.layers]

    @property
    def shares_extractor(self) -> bool:
        """Whether an on-policy model's actor and critic read the same features."""
        weights, of_critic = self.model.weights, "vf_features_extractor."
        return all(
            tensor.data_ptr() == weights[name.removeprefix("vf_")].data_ptr()
            for name, tensor in weights.items()
            if name.startswith(of_critic)
        )

    @cached_property
    def towers(self) -> dict[Path, str]:
        """For each image that a `NatureCNN` reads, the CNN's name within the extractor."""
        paths = (path for path, _ in leaves(self.model.spaces[0]))
        names = {path: f"extractors.{path[0]}." if path else "" for path in paths}
        weights, extractor = self.model.weights, self.actor.extractor
        return {p: name for p, name in names.items() if f"{extractor}{name}cnn.0.weight" in weights}

    @property
    def cnn_features(self) -> int:
        for name in self.towers.values():
            return self._shape(f"{self.actor.extractor}{name}linear.0.weight")[0]
        return 0

    def require_built_in_extractor(self) -> None:
        """Raises unless fastrl's own networks can compute the model's features."""
        chosen = self.model.policy_kwargs.get("features_extractor_class")
        images = {path for path, leaf in leaves(self.model.spaces[0]) if is_image(leaf)}
        if chosen is not None and origin_of(chosen) not in _EXTRACTORS:
            problem = f"its features_extractor_class {name_of(chosen)} is code, which is never run"
        elif self.cnn_features > CNN_FEATURES:
            problem = f"its NatureCNN has {self.cnn_features} features, and fastrl's has fewer"
        elif self.towers and self.towers.keys() != images:
            problem = "its extractor and fastrl's CNN differ on what counts as an image"
        else:
            return
        raise FastRLError(
            f"{problem}: in Python, pass an instance of the extractor to fastrl.load as encoder="
        )

    def activation(self) -> str:
        model = self.model
        if "activation_fn" in model.policy_kwargs:
            chosen = model.policy_kwargs["activation_fn"]
            if origin_of(chosen) in _ACTIVATION_NAMES:
                return _ACTIVATION_NAMES[origin_of(chosen)]
            problem = f"fastrl lacks its activation_fn {origin_of(chosen)}. If that computes"
        elif model.has_own_policy_class:
            problem = (
                f"its policy class {model.policy_class} is code, which is never run. If that class"
                " only chooses the layers, and their activation_fn is"
            )
        else:
            return "tanh" if self.is_on_policy else "relu"
        raise FastRLError(f"{problem} one of {', '.join(ACTIVATIONS)}, name it as activation")

    def settings(self, *, has_encoder: bool) -> dict[str, Any]:
        """The settings that shape the networks, apart from the activation."""
        model, kwargs = self.model, self.model.policy_kwargs
        *hidden, outputs = self._sizes(self.actor)
        settings: dict[str, Any] = {"net_arch": hidden, "use_masks": model.is_maskable}
        if not has_encoder:
            settings["cnn"] = bool(self.towers)
        if self.critics and (of_critic := self._sizes(self.critics[0])[:-1]) != hidden:
            settings["critic_net_arch"] = of_critic
        if model.algo in ("td3", "sac", "tqc"):
            settings["n_critics"] = len(self.critics)
        if model.algo == "tqc":
            settings["n_quantiles"] = self._sizes(self.critics[0])[-1]
        if model.algo == "qrdqn" and isinstance(actions := model.spaces[1], spaces.Discrete):
            settings["n_quantiles"] = outputs // int(actions.n)
        if model.is_recurrent:
            if "lstm_actor.weight_ih_l1" in model.weights:
                raise FastRLError("its n_lstm_layers is more than 1, and fastrl has a single LSTM")
            has_two = "critic.weight" not in model.weights
            settings |= {"rnn": "lstm", "rnn_for": "both" if has_two else "actor"}
            settings["rnn_size"] = self._shape("lstm_actor.weight_hh_l0")[1]
        if model.value("use_sde"):
            if kwargs.get("squash_output") or kwargs.get("clip_mean", 2) != 2:
                name = "squash_output" if kwargs.get("squash_output") else "a clip_mean but 2"
                raise FastRLError(f"it has gSDE with {name}, which fastrl lacks")
            settings["use_expln"] = kwargs.get("use_expln", False)
        if model.has_own_policy_class:
            log.warning(
                f"the policy class {model.policy_class} is not run: fastrl takes the weights for"
                " those of Stable-Baselines3's usual networks"
            )
        return settings
