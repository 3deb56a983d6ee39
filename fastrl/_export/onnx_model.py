"""The deterministic policy and the critic as one ONNX graph, from raw observations to actions."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fastrl._agent import Agent
from fastrl._errors import FastRLError
from fastrl._extras import import_extra
from fastrl._policy import Policy

_OPSET = 18
_EXAMPLE_ROWS = 3


class _Deployed(nn.Module):
    """`Policy.encode`, `act` and `values`, in torch alone."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self.actor = copy.deepcopy(policy.actor.module).cpu()
        critic = policy.linear_baseline if policy.critic is None else policy.critic.module
        assert critic is not None
        self.critic: nn.Module = copy.deepcopy(critic).cpu()
        if policy.actor is policy.critic:
            self.critic = self.actor
        # The critic's output is turned into a value by an affine map.
        offset, at_one = policy.to_values(torch.tensor([0.0, 1.0], dtype=torch.float64)).tolist()
        self._scaler = copy.copy(policy.observation_scaler)
        if self._scaler is not None:
            self._scaler.shift, self._scaler.scale = (
                self._scaler.shift.cpu(),
                self._scaler.scale.cpu(),
            )
        self._value_offset, self._value_scale = offset, at_one - offset

    def example(self) -> Tensor:
        space, depth = self._policy.observations.space, self._policy.history.depth
        shape = (_EXAMPLE_ROWS, *[depth] * (depth > 1), *(space.shape or ()))
        is_discrete = isinstance(space, spaces.Discrete)
        return torch.zeros(shape, dtype=torch.int64 if is_discrete else torch.float32)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._inputs(observation)
        if self._scaler is not None:
            rows = self._scaler.apply(rows)
        if self.actor is self.critic:
            outputs = self.actor(rows, ("policy", "value"))
        elif self._policy.critic is None:
            at_the_start = self.critic(rows, torch.zeros_like(rows[:, 0]))
            outputs = self.actor(rows, ("policy",)) | {"value": at_the_start[:, None]}
        else:
            outputs = self.actor(rows, ("policy",)) | self.critic(rows, ("value",))
        value = outputs["value"][:, 0] * self._value_scale + self._value_offset
        return self._action(outputs["policy"]), value

    def _inputs(self, observation: Tensor) -> Tensor:
        space, history = self._policy.observations.space, self._policy.history
        if isinstance(space, spaces.Discrete):
            classes = torch.arange(int(space.start), int(space.start + space.n))
            observation = (observation[..., None] == classes).float()
        orders = [observation.reshape(-1, history.depth, history.frame_size)]
        for _ in range(history.differences):
            orders.append(orders[-1][:, 1:] - orders[-1][:, :-1])
        if history.depth > 1:
            orders = [torch.stack([order[:, -history.frames :] for order in orders], dim=2)]
        return orders[0].reshape(-1, self._policy.input_size)

    def _action(self, outputs: Tensor) -> Tensor:
        space = self._policy.actions.space
        if isinstance(space, spaces.Discrete):
            return outputs.argmax(1) + int(space.start)
        assert isinstance(space, spaces.Box)
        low, high = (torch.tensor(bound, dtype=torch.float32) for bound in (space.low, space.high))
        return torch.minimum(torch.maximum(outputs.reshape(-1, *space.shape), low), high)


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """The exporter remarks on its own internals, and on libraries that nobody asked about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            for category in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            yield
    finally:
        logger.setLevel(level)


def to_onnx(agent: Agent) -> bytes:
    onnx = import_extra("onnx", "onnx", "export", "ONNX export")
    import_extra("onnxscript", "onnxscript", "export", "ONNX export")
    module = _Deployed(agent._policy).eval()
    try:
        with _without_chatter():
            program = torch.onnx.export(
                module,
                (module.example(),),
                input_names=["observation"],
                output_names=["action", "value"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FastRLError(f"torch cannot export these networks: {cause}") from error
    assert program is not None
    model = program.model_proto
    if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise FastRLError("the networks fix the batch size: use -1 or x.shape[0], and not len(x)")
    for node in model.graph.node:  # It would hold the paths and the source of this machine.
        del node.metadata_props[:]
    content = io.BytesIO()
    onnx.save_model(model, content)
    return content.getvalue()
