import gc
import importlib.util
import os
import signal
import sys

import pytest

# Tests run side by side, and the idle threads of torch and of NumPy's BLAS would spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# .ci/sanitize points the tests at a build of its own.
if path := os.environ.get("FASTRL_TEST_CORE"):
    import fastrl

    spec = importlib.util.spec_from_file_location("fastrl._core", path)
    fastrl._core = sys.modules["fastrl._core"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fastrl._core)

import torch

from fastrl._utils.extension import core

from support import cuda_emulator


def pytest_configure():
    # By default, the garbage collector would scan torch's objects again and again.
    gc.set_threshold(20_000)
    # A shell's background job ignores SIGINT, which the tests of Ctrl-C would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Nearly every test of the CUDA code needs the emulator, which takes a while to compile."""
    for item in items:
        if item.path.parent.name == "cuda":
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The imported modules never become garbage, so no later collection need look at them."""
    gc.freeze()


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == core.isa() else pytest.mark.slow)
        for name in core.available_isas()
    ]
)
def isa(request):
    """Runs the test on each instruction set that this machine has. A quick run takes the best."""
    before = core.isa()
    core.select_isa(request.param)
    yield request.param
    core.select_isa(before)


@pytest.fixture(scope="session")
def emulated():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux's ucontext")
    pytest.importorskip("pybind11")
    return cuda_emulator.load(cuda_emulator.build())


@pytest.fixture(autouse=True)
def _seeded_torch():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def one_thread(_seeded_torch):
    """On small networks, torch's other threads would only spin."""
    torch.set_num_threads(1)


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    """An empty working folder, from which a new process finds what this one does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(autouse=True)
def _no_gpu_unless_marked(request, monkeypatch):
    """Otherwise `device=auto` would make the other tests depend on the machine."""
    if request.node.get_closest_marker("gpu") is None and torch.cuda.is_available():
        torch.cuda.init()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def compiled_cache(tmp_path_factory, monkeypatch):
    """Keeps the machine code of a `CompiledEnv` out of the home folder."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "numba"))
