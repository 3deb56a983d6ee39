"""The command line and ONNX, on hard tasks."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector.utils import batch_space

import fastrl

from support.commands import QUICK, fastrl_command, read_json, refusal, train
from support.rich_envs import IMAGE, MIXED, NESTED, SMALL, VECTOR, Rich

pytestmark = pytest.mark.usefixtures("one_thread")
pytestmark = pytest.mark.usefixtures("scratch_folder")
SCALED = dict.fromkeys(("normalize_obs", "normalize_value"), True)


def named(root, tree):
    if not isinstance(tree, dict | tuple):
        return {root: tree}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {n: x for key, part in parts for n, x in named(f"{root}.{key}", part).items()}


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (
            fastrl.PPO,
            {
                "seen": Dict(image=IMAGE, rest=NESTED),
                "actions": MIXED,
                "masks": "info",
                "rewards": 2,
            },
            {**SMALL, **SCALED, "rnn": "lstm", "rnn_size": 4},
        ),
        (fastrl.PPO, {"state": "info"}, {**SMALL, "rnn": "gru", "central_critic": True}),
        (fastrl.SAC, {"seen": IMAGE, "actions": Tuple([VECTOR, VECTOR])}, {"net_arch": [8]}),
        (fastrl.TQC, {"actions": VECTOR}, {"net_arch": [8]}),
        (fastrl.QRDQN, {}, {"net_arch": [8], "n_quantiles": 3, "dueling": True}),
    ],
    ids=["everything", "central critic", "sac", "tqc", "qrdqn"],
)
@pytest.mark.slow
def test_an_onnx_model_acts_and_remembers_as_the_agent_does(kind, env, settings):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent, sample = (
        kind(partial(Rich, **env), learning_rate=0.02, **settings).learn(48),
        Rich(**env),
    )
    fastrl.export(agent, "policy.onnx")
    session, state = onnxruntime.InferenceSession("policy.onnx"), None
    sizes = {given.name: given.shape[1:] for given in session.get_inputs()}
    carried = {"state": np.zeros((7, *sizes["state"]), np.float32)} if "state" in sizes else {}
    sample.reset(seed=0)
    for _ in range(3):
        seen = batch_space(agent.observation_space, 7).sample()
        masks = np.array([sample.draw_mask() for _ in range(7)], bool) if "masks" in env else None
        given = {
            n: x.astype(np.float32) if x.dtype.itemsize == 1 else x
            for n, x in named("observation", seen).items()
        }
        given |= carried | ({} if masks is None else {"action_mask": masks})
        names = [output.name for output in session.get_outputs()]
        found = dict(zip(names, session.run(None, given), strict=True))
        expected = {} if "state" in env else {"value": agent.value(seen, state)}
        actions, state = agent.predict(seen, state, action_masks=masks)
        expected |= named("action", actions)
        if carried:
            carried, expected["next_state"] = (
                {"state": found["next_state"]},
                state[:, : sizes["state"][0]],
            )
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-4, rtol=1e-4)


def test_a_run_of_everything_resumes_and_is_evaluated(capsys):
    flags = "--rnn gru --rnn-size 4 --central-critic --normalize-obs --norm-obs-keys seen"
    assert (
        train(f"--env support.rich_envs:Everything-v0 {QUICK} {flags} --n-epochs 1 --run-dir run")
        == 0
    )
    said = "".join(capsys.readouterr())
    assert "action masks; a privileged state" in said and "actor_rnn gru 4" in said
    assert train("--resume run --total-timesteps 384") == 0
    assert train("--config run/config.toml --run-dir again --total-timesteps 128") == 0
    capsys.readouterr()
    assert fastrl_command("eval run --episodes 4 --json") == 0
    assert set(json.loads(capsys.readouterr().out)["returns"]) == {3 * 6, 3 * 15}
    with pytest.raises(fastrl.FastRLError, match="use_masks is settled when an agent is made"):
        fastrl.load("run", use_masks=False)


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        ("classic/tictactoe_v3", "--env-kwargs screen_height=60"),
        ("mpe2:mpe/simple_spread-v4", "--central-critic --max-episode-steps 4"),
    ],
)
def test_games_train_resume_and_play(env, flags, capsys):
    pytest.importorskip("mpe2")
    image = pytest.importorskip("PIL.Image")
    small = "--n-envs 2 --n-steps 8 --batch-size 16 --total-timesteps 48 --eval-episodes 2"
    assert train(f"--env {env} {small} {flags} --run-dir run") == 0
    assert train("--resume run --total-timesteps 96") == 0
    summary = read_json("run/summary.json")
    assert summary["timesteps"] == 96 and summary["eval_env_backend"] == "pettingzoo"
    assert fastrl_command("eval run/checkpoints/last.safetensors --episodes 2") == 0
    assert fastrl_command("play run --episodes 1 --video game.gif") == 0
    with image.open("game.gif") as gif:
        assert gif.n_frames >= 3
    assert "agent's is" in refusal("eval run --env CartPole-v1", capsys)


def test_the_zoos_recurrent_entries_are_read():
    entry = (
        "policy: MlpLstmPolicy\n  policy_kwargs: dict(lstm_hidden_size=5, enable_critic_lstm=False)"
    )
    Path("zoo.yml").write_text(f"CartPole-v1:\n  {entry}\n")
    assert train(f"--config zoo.yml {QUICK} --n-epochs 1 --run-dir run") == 0
    weights = fastrl.load("run").state_dict()
    assert weights["actor_rnn.cell.weight_hh"].shape == (20, 5)
    assert "critic_rnn.cell.weight_hh" not in weights
