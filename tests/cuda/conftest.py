import pytest
import torch

from fastrl._models.device_choice import why_no_gpu
from fastrl.ops._device import NOT_BUILT, Gpu, cuda_module, gpu_of

from support.cuda_emulator import CPU, standing_in

REAL = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="session")
def emulated_gpu(emulated):
    return Gpu(CPU, emulated)


def _gpu(request):
    """A kernel that failed its check would fall back to its reference, and so pass any test."""
    if request.param == "cuda":
        if reason := why_no_gpu() or (cuda_module() is None and NOT_BUILT):
            pytest.skip(reason)
        gpu = gpu_of(torch.device("cuda"))
    elif request.param == "references":
        gpu = Gpu(CPU, None)
    else:
        gpu = request.getfixturevalue("emulated_gpu")
        gpu.module.controls.set_reversed(request.param == "reversed")
    with standing_in(gpu):
        yield gpu
    assert not any(gpu._problems.values())


@pytest.fixture(params=["emulated", "reversed", REAL])
def kernels(request):
    """The CUDA kernels: emulated in both orders of threads and blocks, and on a GPU."""
    yield from _gpu(request)


@pytest.fixture(params=["emulated", "reversed", "references", REAL])
def gpu(request):
    """The CUDA kernels, and the reference implementations that they fall back to."""
    yield from _gpu(request)


@pytest.fixture(params=["emulated", "references", REAL])
def trainer_gpu(request):
    yield from _gpu(request)


@pytest.fixture(params=["emulated", REAL])
def compiled_gpu(request):
    yield from _gpu(request)


@pytest.fixture(params=[REAL])
def real_gpu(request):
    yield from _gpu(request)
