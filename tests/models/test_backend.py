"""An agent says which collector and which update it takes, and what rules out faster ones."""

import json
from pathlib import Path

import pytest
from torch import nn

import fastrl

from support.commands import fastrl_command


@pytest.mark.parametrize(
    ("kind", "settings", "collector", "update", "causes"),
    [
        (fastrl.PPO, {}, "fused", "fused", []),
        (fastrl.SAC, {}, "fused", "fused", []),
        (fastrl.TRPO, {}, "fused", "fused", []),
        (fastrl.PPO, {"frame_stack": 2}, "fused", "fused", []),
        (fastrl.PPO, {"loss": lambda outputs, batch, loss: loss}, "fused", "python", ["loss="]),
        (fastrl.PPO, {"rnn": "gru"}, "fused", "fused", []),
        (fastrl.PPO, {"actor": nn.Linear(3, 1)}, "fused", "fused", []),
        (fastrl.PPO, {"encoder": nn.Mish()}, "python", "python", ["encoder="]),
        (fastrl.A2C, {"net_backend": "torch"}, "python", "python", ["net_backend=torch"]),
        (
            fastrl.PPO,
            {"env_backend": "gymnasium", "obs_differences": 1},
            "python",
            "fused",
            ["env_backend=gymnasium"],
        ),
    ],
)
def test_each_setting_that_rules_out_a_path_is_named(kind, settings, collector, update, causes):
    backend = kind("Pendulum-v1", **settings).backend
    assert (backend["collector"], backend["update"]) == (collector, update)
    assert [sentence.partition(" rules out ")[0] for sentence in backend["fallbacks"]] == causes


def test_the_mapping_is_read_only_and_a_loaded_agent_has_one(tmp_path):
    agent = fastrl.PPO("CartPole-v1")
    wanted = {"device": "cpu", "env_backend": "native", "net_backend": "native"}
    assert agent.backend == wanted | {"collector": "fused", "update": "fused", "fallbacks": []}
    with pytest.raises(TypeError):
        agent.backend["device"] = "cuda"
    agent.save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent")
    assert loaded.backend == agent.backend | {"env_backend": None, "collector": None}
    assert loaded.learn(1).backend == agent.backend


def test_a_run_says_it_in_its_opening_lines_and_its_summary(scratch_folder, capsys):
    flags = "--env CartPole-v1 --env-backend gymnasium --total-timesteps 2048 --eval-episodes 1"
    assert fastrl_command(f"train {flags} --run-dir run") == 0
    summary, output = json.loads(Path("run/summary.json").read_text()), "".join(capsys.readouterr())
    assert (summary["collector"], summary["update"]) == ("python", "fused")
    (sentence,) = summary["fallbacks"]
    assert sentence.startswith("env_backend=gymnasium rules out the fused collector")
    assert "collector python, update fused" in output and output.count(sentence) == 1
