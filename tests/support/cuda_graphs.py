"""CUDA graphs as the CPU can imitate them: a replay repeats torch's ops, and runs no Python."""

import math
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def would_wait(op):
    """Indexing has such a tag only for the sake of masks."""
    return bool(WAITING_TAGS & set(op.tags)) and op is not torch.ops.aten.index.Tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(op, args, kwargs):
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


def _alias(tensor):
    """The same memory, which autograd does not follow."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class _Capture(TorchDispatchMode):
    """It has to run the ops to learn their shapes, and so keeps what is needed to undo them."""

    def __init__(self):
        super().__init__()
        self.ops, self._overwritten, self._made = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if would_wait(op):
            raise RuntimeError("called a synchronizing CUDA operation")
        if (
            op.is_view
            or torch.Tag.inplace_view in op.tags
            or op is torch.ops.aten._unsafe_view.default
        ):
            return op(*args, **kwargs)
        written = [*map(_alias, _written(op, args, kwargs))]
        # This op's schema does not say that it updates the running statistics.
        statistics = _tensors(args[3:5]) if op is torch.ops.aten.native_batch_norm.default else []
        self._overwritten += [(tensor, tensor.clone()) for tensor in (*written, *statistics)]
        arguments = tree_map_only(torch.Tensor, _alias, (args, kwargs))
        result = op(*args, **kwargs)
        made = [] if written else [*map(_alias, _tensors(result))]
        self._made += made
        self.ops.append((op, *arguments, made))
        return result

    def undo(self):
        for tensor, values in reversed(self._overwritten):
            tensor.copy_(values)
        for tensor in self._made:
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)


class ImitatedGraphs:
    def warm_up(self, step):
        step()

    def capture(self, steps):
        capture, replays = _Capture(), []
        try:
            for step in steps:
                with capture:
                    step()
                replays.append(partial(self._replay, capture.ops))
                capture.ops = []
        finally:
            capture.undo()
        return replays

    def _replay(self, ops):
        for op, args, kwargs, made in ops:
            for target, values in zip(made, _tensors(op(*args, **kwargs)), strict=False):
                target.copy_(values)
