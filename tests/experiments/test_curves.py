"""fastrl.plot, and the bands of its curves."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import fastrl
from fastrl._experiments.curves import curve
from fastrl._experiments.results import find_runs, group_runs

from support.written_runs import write_run, write_runs

pytestmark = pytest.mark.usefixtures("scratch_folder")
pytest.importorskip("matplotlib")


def last_point(statistic, band):
    (group,) = group_runs(find_runs([Path("group")]))
    line = curve(group.runs, "timesteps", "episode_return", statistic, band)
    return line.centre[-1], line.low[-1], line.high[-1]


def test_one_seed_that_learns_nothing_does_not_shade_the_whole_plot():
    finals = [0, *range(492, 501)]
    write_runs("group", finals)
    assert last_point("mean", "range") == pytest.approx((np.mean(finals), 0, 500))
    np.random.seed(0)
    expected = stats.bootstrap([finals], np.mean, method="percentile").confidence_interval
    assert last_point("mean", "ci")[1:] == pytest.approx(expected, abs=5) and expected.low > 340
    centre, low, _ = last_point("iqm", "ci")
    assert centre == pytest.approx(stats.trim_mean(finals, 0.25)) and low > 400


def test_a_run_that_ended_with_an_error_is_drawn_only_on_its_own(caplog):
    write_runs("all/group", [10, 20])
    write_run("all/group/seed_2", -1e30, seed=2, ended_by="error")
    (axes,) = fastrl.plot(Path("all")).axes
    assert list(axes.lines[0].get_ydata()) == [0, 15]
    assert axes.get_legend().get_texts()[0].get_text() == "ppo (mean and 95% interval of 2 runs)"
    assert "leaves out all/group/seed_2" in caplog.text
    (axes,) = fastrl.plot(["all/group/seed_2"]).axes
    assert axes.lines[0].get_ydata()[-1] == -1e30
    assert [path.name for path in Path().iterdir()] == ["all"]


def test_it_writes_the_file_that_it_is_given():
    write_runs("group", [1, 2])
    figure = fastrl.plot("group", Path("out.pdf"), x="seconds", y=["episode_return", "episodes"])
    assert [axes.get_ylabel() for axes in figure.axes] == ["episode return", "episodes"]
    assert list(figure.axes[0].lines[0].get_xdata()) == [2, 4]
    assert Path("out.pdf").read_bytes().startswith(b"%PDF")


def test_a_notebook_shows_the_picture_once_in_each_cell(monkeypatch):
    shown, shell = [], SimpleNamespace(execution_count=1)
    display = SimpleNamespace(display=lambda bundle, raw: shown.append(bundle["image/png"][1:4]))
    ipython = SimpleNamespace(get_ipython=lambda: shell, display=display, version_info=(9, 0))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    write_runs("group", [1])
    figure = fastrl.plot("group")
    figure._ipython_display_()  # A notebook calls this for the value of a cell.
    assert shown == [b"PNG"]
    shell.execution_count = 2
    figure._ipython_display_()
    assert shown == [b"PNG", b"PNG"]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "needs a run folder"),
        (None, {}, "paths of run folders, not NoneType"),
        ("", {}, "must be a non-empty string"),
        ("group", {"band": "std"}, "band must be one of ci, range"),
        ("group", {"y": []}, "y must be"),
        ("group", {"output": "out"}, "must end in .png"),
    ],
)
def test_wrong_arguments_are_named(runs, options, message):
    write_runs("group", [1])
    with pytest.raises(fastrl.FastRLError, match=re.escape(message)):
        fastrl.plot(runs, **options)
