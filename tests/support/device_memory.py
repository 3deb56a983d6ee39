"""A device whose memory is apart from the host's, as a GPU's is.

Its tensors are on torch's meta device, and their values lie in CPU tensors that only this module
sees. So a tensor in the wrong place is an error, and every wait for the device can be counted.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from fastrl._models import device_choice
from fastrl.ops._device import Gpu

from support.cuda_emulator import CPU, standing_in
from support.cuda_graphs import would_wait

DEVICE, aten = torch.device("meta"), torch.ops.aten
COPIES = (aten.copy_.default, aten._to_copy.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default)


def _over(storage, like):
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


class Memory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()
        self._on_host = {}

    def values(self, leaf):
        """The CPU tensor behind one of the device's."""
        if not (torch.is_tensor(leaf) and leaf.is_meta):
            return leaf
        storage = leaf.untyped_storage()
        if storage not in self._on_host:
            self._on_host[storage] = torch.UntypedStorage(storage.nbytes())
        return _over(self._on_host[storage], leaf)

    def _on_device(self, leaf):
        if not torch.is_tensor(leaf):
            return leaf
        storage = torch.UntypedStorage(leaf.untyped_storage().nbytes(), device=DEVICE)
        self._on_host[storage] = leaf.untyped_storage()
        return _over(storage, leaf)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        reads_device, target = any(t.is_meta for t in tensors), kwargs.get("device")
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default
        if is_view or not (reads_device or target == DEVICE):
            return op(*args, **kwargs)

        mixes = reads_device and any(t.is_cpu and t.ndim for t in tensors)
        if mixes and op not in COPIES and not (op in TAKE_HOST_INDICES and args[0].is_meta):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
        if op in COPIES and (mixes or target not in (None, args[0].device)):
            is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
            self.waits["blocking copy"] += not is_queued
        elif would_wait(op):
            self.waits[str(op)] += 1

        host_kwargs = tree_map(self.values, kwargs) | ({"device": CPU} if target else {})
        result = op(*tree_map(self.values, args), **host_kwargs)
        if op._schema.is_mutable and "out" in kwargs:
            return kwargs["out"]
        if op._schema.is_mutable and op._schema.arguments[0].alias_info:
            return args[0] if op._schema.returns else None
        return result if target == CPU else tree_map(self._on_device, result)


class _FromData(TorchFunctionMode):
    """For the meta device, these two would drop their data before any op is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            like, *args = args
            function, kwargs = torch.tensor, {"dtype": like.dtype, "device": like.device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


class _Kernels:
    """The emulator's module, or one of its objects, for the device's tensors and no others."""

    def __init__(self, inner, memory):
        self._inner, self._memory = inner, memory

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        return _Kernels(found, self._memory) if callable(found) else found

    def __call__(self, *arguments):
        with _disable_current_modes():
            arguments = tree_map(self._unwrapped, arguments)
        result = self._inner(*arguments)
        return _Kernels(result, self._memory) if isinstance(self._inner, type) else result

    def _unwrapped(self, leaf):
        assert not torch.is_tensor(leaf) or leaf.is_meta, "a kernel was given a tensor of the host"
        return leaf._inner if isinstance(leaf, _Kernels) else self._memory.values(leaf)


class DistantGpu(Gpu):
    def __init__(self, module):
        self.memory, self._is_copying = Memory(), False
        super().__init__(DEVICE, module and _Kernels(module, self.memory))

    def read_later(self, tensor):
        """Copies that start before the first of them is asked for cost one wait."""
        copy, self._is_copying = tensor.detach().to(CPU, non_blocking=True), True

        def values():
            self.memory.waits["read"] += self._is_copying
            self._is_copying = False
            return copy.numpy()

        return values

    def take_waits(self):
        waits, self.memory.waits = +self.memory.waits, Counter()
        return waits

    def _find_problem(self, name, check):
        """In this thread, which has the modes."""
        check(self)


@contextmanager
def distant_gpu(module):
    """Meanwhile, `device="cuda"` is that device."""
    gpu, asked_device = DistantGpu(module), device_choice._asked_device

    def choose(settings, comm):
        return DEVICE if settings.device == "cuda" else asked_device(settings, comm)

    with (
        standing_in(gpu),
        mock.patch.object(device_choice, "_asked_device", choose),
        _FromData(),
        gpu.memory,
    ):
        yield gpu
