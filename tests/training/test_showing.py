"""`learn`'s progress bar and `fastrl.play`, in a notebook and outside one."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import fastrl

from support.on_policy import ROWS, make
from support.toy_envs import Counter, same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder", "one_thread")
image = pytest.importorskip("PIL.Image")


class Painter(Counter):
    """Each frame's brightness shows its step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=3, render_mode=None):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((4, 6, 3), 20 * self.count, np.uint8)


def steps_shown(gif):
    with image.open(gif) as frames:
        return [
            frames.seek(i) or frames.convert("L").getpixel((0, 0)) // 20
            for i in range(frames.n_frames)
        ]


@pytest.fixture
def shown(monkeypatch):
    """Stands in for a notebook. It gives what the cell's outputs hold."""
    outputs = []

    def display(content, raw=False, display_id=False):
        outputs.append(content)
        index = len(outputs) - 1
        return SimpleNamespace(update=lambda content, raw: outputs.__setitem__(index, content))

    module = SimpleNamespace(display=display, Image=lambda data, format: io.BytesIO(data))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object, display=module))
    return outputs


def test_outside_a_notebook_progress_is_shown_only_if_asked_for(capsys):
    agent = make("ppo").learn(ROWS)
    assert capsys.readouterr().out == ""
    agent.learn(2 * ROWS, progress_bar=True)
    assert capsys.readouterr().out.splitlines()[-1].startswith("256/256 steps  return")
    assert same_tensors(agent.state_dict(), make("ppo").learn(3 * ROWS).state_dict())
    with pytest.raises(fastrl.FastRLError, match="progress_bar must be true or false"):
        agent.learn(ROWS, progress_bar="maybe")


def test_a_notebook_gets_one_bar_for_each_call(shown, capsys):
    agent = make("ppo").learn(ROWS, progress_bar=False).learn(2 * ROWS)
    agent.learn(9 * ROWS, lambda run, report: run.stop())
    fastrl.train(make("ppo", total_timesteps=ROWS), eval_episodes=0)
    bars = [bar["text/html"].partition(" style")[0] for bar in shown]
    counts = [(256, 256), (128, 1152), (128, 128)]
    assert bars == [f'<progress value="{done}" max="{total}"' for done, total in counts]
    assert "steps/s" in shown[0]["text/plain"] and "steps/s" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "settings", "steps"),
    [
        (Painter, {"env_kwargs": {"length": 4}}, 4),
        (Painter, {"max_episode_steps": 2}, 2),
        (lambda: Painter(5, "rgb_array"), {"env_wrapper": lambda env: TimeLimit(env, 4)}, 4),
    ],
)
def test_play_records_the_agents_own_environment(env, settings, steps):
    result = fastrl.play(fastrl.PPO(env, **settings), episodes=2, video="out.gif")
    assert list(result.returns) == [steps] * 2
    assert steps_shown("out.gif") == [*range(steps + 1)] * 2


def test_play_leaves_the_users_object_as_it_was():
    env = Painter(2)
    fastrl.play(fastrl.PPO(Counter), env, video="out.gif")
    assert steps_shown("out.gif") == [0, 1, 2]
    assert not env.closed and not {"step", "reset"} & vars(env).keys() and env.render_mode is None


@pytest.mark.parametrize("video", [None, "out.gif"])
def test_a_notebook_shows_the_picture(video, shown, tmp_path):
    fastrl.play(fastrl.PPO(Painter), video=video)
    (gif,) = shown
    assert steps_shown(gif) == [0, 1, 2, 3]
    assert [path.name for path in tmp_path.iterdir()] == ([video] if video else [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Painter(3, "ansi")}, "made with render_mode='ansi'"),
        ({"env": Counter}, "has no rgb_array render mode"),
        ({"env": "CartPole-v1"}, "observation space"),
        ({"env": fastrl.envs.make("CartPole-v1")}, "only single"),
        ({"episodes": 0}, "episodes must be"),
        ({"video": "out.avi"}, "must end in .gif or .mp4"),
        ({"video": 3}, "video must be"),
        ({"video": None}, 'no display .* video="out.gif"'),
    ],
)
def test_refusals(arguments, message, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(fastrl.FastRLError, match=message):
        fastrl.play(fastrl.PPO(Painter), **{"video": "out.gif"} | arguments)
    assert not list(tmp_path.iterdir())
