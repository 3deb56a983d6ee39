"""The deterministic policy and the critic as one ONNX graph, from raw observations to actions."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fastrl._agent import Agent
from fastrl._errors import FastRLError
from fastrl._extras import import_extra
from fastrl._nets.base import Network
from fastrl._normalize import Scaling
from fastrl._policy import Policy
from fastrl._spaces import ScaledActionCodec

_OPSET = 18
_EXAMPLE_ROWS = 3


class _Deployed(nn.Module):
    """`Policy.encode`, `act` and `values`, in torch alone."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self.parts = nn.ModuleList(
            copy.deepcopy(network.module) for network in policy.networks
        ).cpu()
        self.linear = policy.linear_baseline and copy.deepcopy(policy.linear_baseline).cpu()
        scalers = (network.scaler for network in policy.networks)
        self._scalings = [
            s and Scaling(s.shift.cpu().clone(), s.scale.cpu().clone()) for s in scalers
        ]
        # The critic's output is turned into a value by an affine map.
        offset, at_one = policy.to_values(torch.tensor([0.0, 1.0], dtype=torch.float64)).tolist()
        self._value_offset, self._value_scale = offset, at_one - offset

    def example(self) -> Tensor:
        space, depth = self._policy.observations.space, self._policy.history.depth
        shape = (_EXAMPLE_ROWS, *[depth] * (depth > 1), *(space.shape or ()))
        is_discrete = isinstance(space, spaces.Discrete)
        return torch.zeros(shape, dtype=torch.int64 if is_discrete else torch.float32)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        rows, policy = self._inputs(observation), self._policy
        of_actor = self.parts[0](self._scaled(0, rows), ("policy", "value"))

        def evaluate(network: Network, inputs: Tensor, heads: Collection[str]) -> Any:
            index = policy.networks.index(network)
            return self.parts[index](self._scaled(index, inputs), heads) if index else of_actor

        if self.linear is None:
            value = policy.estimate(rows, evaluate)
        else:
            value = self.linear(self._scaled(0, rows), torch.zeros_like(rows[:, 0]))
        return self._action(of_actor["policy"]), value * self._value_scale + self._value_offset

    def _scaled(self, index: int, inputs: Tensor) -> Tensor:
        return inputs if (scaling := self._scalings[index]) is None else scaling.apply(inputs)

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
        if isinstance(codec := self._policy.actions, ScaledActionCodec):
            centre, half = (
                torch.tensor(x, dtype=torch.float32) for x in (codec.centre, codec.half_range)
            )
            outputs = outputs.tanh() * half + centre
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
