"""The deterministic policy and the critic as one ONNX graph, from raw observations to actions."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch

from fastrl._training.export.module import ExportedPolicy
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError
from fastrl._utils.optional import import_extra

_OPSET = 18


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """The exporter remarks on its own internals, and on libraries that nobody asked about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*The axis name")
            for category in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            yield
    finally:
        logger.setLevel(level)


def to_onnx(agent: AgentInternals) -> bytes:
    onnx = import_extra("onnx", "onnx", "export", "ONNX export")
    import_extra("onnxscript", "onnxscript", "export", "ONNX export")
    module = ExportedPolicy(agent.policy).eval()
    examples = module.examples()
    batch = {0: "batch"}
    try:
        with _without_chatter():
            program = torch.onnx.export(
                module,
                (list(examples.values()),),
                input_names=list(examples),
                output_names=module.output_names(),
                dynamic_shapes=([batch] * len(examples),),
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
    for node in model.graph.node:  # The metadata would hold this machine's paths and source code.
        del node.metadata_props[:]
    content = io.BytesIO()
    onnx.save_model(model, content)
    return content.getvalue()
