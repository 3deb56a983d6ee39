import pytest

from support.sb3_scripts import OURS, THEIRS


@pytest.fixture(params=[OURS, THEIRS], ids=["fastrl", "sb3"])
def library(request):
    """The test is a script, whose one import is of either library."""
    return request.param


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, one_thread):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "sb3"))
