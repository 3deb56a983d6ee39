import pytest
import torch

import fastrl
from fastrl import PPO, FastRLError

from support.internals import snapshot_of
from support.on_policy import NORMALIZED
from support.toy_envs import same_tensors

SETTINGS = {
    **NORMALIZED,
    "preset": False,
    "n_envs": 20,
    "n_steps": 45,
    "batch_size": 300,
    "n_epochs": 2,
    "net_arch": [16],
    "max_episode_steps": 120,
    "total_timesteps": 3600,
    "learning_rate": "lin_1e-2",
}


def untimed(agent):
    return {k: v for k, v in snapshot_of(agent).record["counters"].items() if "seconds" not in k}


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("LunarLander-v3", {"env_kwargs": {"enable_wind": True}}),
        ("Pendulum-v1", {"n_critic_updates": 3, "frame_stack": 2, "obs_differences": 1}),
        ("CartPole-v1", {"desired_kl": 0.01, "learning_rate": 1e-5}),
        ("Acrobot-v1", {"net_backend": "torch", "threads": 1}),
    ],
)
def test_four_updates_equal_two_and_two(env_id, settings, tmp_path, caplog):
    path, settings = tmp_path / "agent", {**SETTINGS, "threads": 2, **settings}
    straight = PPO(env_id, **settings).learn(3600)
    PPO(env_id, **settings).learn(1800).save(path)
    fastrl.load(path).save(path)  # Nothing is lost by an agent that never made its environments.
    resumed = fastrl.load(path, threads=1).learn(900)
    resumed.close()
    resumed.learn(900)
    assert same_tensors(snapshot_of(resumed).tensors, snapshot_of(straight).tensors)
    assert untimed(resumed) == untimed(straight) and not caplog.messages


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"n_envs": 10}, "num_envs is 20"),
        ({"env_kwargs": {"g": 3}}, "g is 10.0"),
        ({"env_backend": "gymnasium"}, "only native"),
        ({"seed": 1}, "not kept"),
    ],
)
def test_other_settings_restart_the_episodes_aloud(changes, reason, tmp_path, caplog):
    PPO("Pendulum-v1", **SETTINGS).learn(900).save(tmp_path / "agent")
    assert fastrl.load(tmp_path / "agent", **changes).learn(900).num_timesteps == 1800
    (line,) = caplog.messages
    assert "episodes restart" in line and reason in line


def test_a_function_is_not_stored_and_is_asked_for(tmp_path):
    settings = {**SETTINGS, "clip_range": lambda left: 0.1 + 0.2 * left}
    straight = PPO("CartPole-v1", **settings).learn(3600)
    PPO("CartPole-v1", **settings).learn(1800).save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent")
    assert loaded.predict([0, 0, 0, 0])[0] in (0, 1)
    with pytest.raises(FastRLError, match=r"fastrl.load\(path, clip_range=...\)"):
        loaded.learn(1800)
    resumed = fastrl.load(tmp_path / "agent", clip_range=settings["clip_range"]).learn(1800)
    assert same_tensors(resumed.state_dict(), straight.state_dict())


def test_load_state_dict_takes_all_or_nothing():
    trained, fresh = PPO("Pendulum-v1", **SETTINGS).learn(900), PPO("Pendulum-v1", **SETTINGS)
    before, state = fresh.state_dict(), trained.state_dict()
    with pytest.raises(FastRLError, match=r"value_normalizer\.mean is .* in the state_dict"):
        fresh.load_state_dict({**state, "value_normalizer.mean": state["log_std"]})
    assert same_tensors(fresh.state_dict(), before)
    fresh.load_state_dict(state)
    assert fresh.value([1, 0, 5]) == trained.value([1, 0, 5]) and fresh.num_timesteps == 0


def test_a_modules_buffers_are_saved_as_they_are_now(tmp_path):
    def actor():
        module = torch.nn.Linear(4, 2)
        module.register_buffer("note", torch.zeros(3, dtype=torch.bfloat16))
        return module

    own = actor()
    agent = PPO("CartPole-v1", actor=own)
    agent.save(tmp_path / "agent")
    own.note = own.note + 1
    agent.save(tmp_path / "agent")
    assert same_tensors(
        fastrl.load(tmp_path / "agent", actor=actor()).state_dict(), agent.state_dict()
    )
