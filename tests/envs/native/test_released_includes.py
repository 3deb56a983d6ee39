"""A user's environment header may include the maths from where release 0.1 had it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = (
    "action_parts",
    "activation",
    "adam",
    "distributions",
    "moments",
    "ppo",
    "scan",
    "standardize",
)
ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(shutil.which("cmake") is None, reason="CMake is not installed")
@pytest.mark.slow
def test_the_build_still_provides_those_headers(tmp_path):
    pybind11 = pytest.importorskip("pybind11")
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, "-DFASTRL_CUDA=OFF", *options], check=True)
    source = tmp_path / "own.cpp"
    source.write_text("".join(f'#include "math/{name}.h"\n' for name in RELEASED))
    folders = [f"-I{ROOT / 'csrc'}", f"-I{tmp_path / 'generated'}"]
    compiled = subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *folders, source], check=False)
    assert compiled.returncode == 0
