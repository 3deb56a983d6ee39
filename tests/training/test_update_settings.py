"""`agent.settings` and `agent.update_settings`."""

import copy
import pickle

import gymnasium
import pytest

import fastrl
from fastrl._config.changes import BUDGET, changeable
from fastrl._config.registry import ALGORITHM_SETTINGS

from support import off_policy, on_policy
from support.commands import fastrl_command, read_rows
from support.goal_envs import Trail
from support.internals import snapshot_of
from support.rich_envs import SMALL, Race
from support.setting_changes import CHANGES, make, train
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")


def state(agent):
    return snapshot_of(agent).tensors


def test_every_setting_that_may_change_is_tried_below():
    accepted = {name for schema in ALGORITHM_SETTINGS.values() for name in changeable(schema())}
    elsewhere = {*BUDGET, "n_sampled_goal", "promotion_games", "promotion_score"}
    assert accepted == {name for *_, changes in CHANGES for name in changes} | elsewhere


@pytest.mark.parametrize(("member", "base", "changes"), CHANGES)
def test_each_change_acts_as_loading_with_it_does(member, base, changes, tmp_path):
    """The agent has trained before, so whatever it has bound or cached must follow the change."""
    file = tmp_path / "agent.safetensors"
    unchanged = train(make(member, **base))
    unchanged.save(file)
    train(unchanged)
    for name, value in changes.items():
        agent = train(make(member, **base))
        agent.update_settings(**{name: value})
        assert agent.settings[name] == value
        loaded = fastrl.load(file, **{name: value})
        assert same_tensors(state(train(agent)), state(train(loaded))), name
        assert not same_tensors(agent.state_dict(), unchanged.state_dict()), name


@pytest.mark.parametrize("net_backend", ["native", "torch"])
@pytest.mark.parametrize(("member", "base", "changes"), CHANGES)
def test_changes_before_training_act_as_arguments_do(member, base, changes, net_backend):
    agent = make(member, **base, net_backend=net_backend)
    agent.update_settings(**changes)
    made = make(member, **base | changes, net_backend=net_backend)
    assert agent.settings == made.settings
    assert same_tensors(state(train(agent)), state(train(made)))


@pytest.mark.parametrize(
    ("before", "after"), [("auto", 0.3), (0.3, "auto_0.1"), ("auto", "auto_2")]
)
def test_the_temperature_can_be_fixed_or_restarted(before, after):
    agent = make("sac", ent_coef=before)
    agent.update_settings(ent_coef=after)
    assert same_tensors(state(train(agent)), state(train(make("sac", ent_coef=after))))


def test_the_number_of_relabelled_goals_can_change():
    settings = {"her": "future", "max_episode_steps": None}
    agent, same, other = (
        off_policy.make("sac", Trail, n_sampled_goal=n, **settings) for n in (4, 1, 4)
    )
    agent.update_settings(n_sampled_goal=1)
    assert same_tensors(state(train(agent)), state(train(same)))
    assert not same_tensors(agent.state_dict(), train(other).state_dict())


@pytest.mark.parametrize("changes", [{"promotion_games": 1000}, {"promotion_score": 2}])
def test_the_rule_of_promotion_can_change(changes):
    rule = {"self_play": True, "promotion_games": 5, "promotion_score": 0.9}
    agent = fastrl.PPO(lambda: Race((1, 1)), **SMALL, **rule)
    assert next(agent.iterate(24))["promotions"] == 1
    agent.update_settings(**changes)
    assert next(agent.iterate(24))["promotions"] == 1


def test_the_settings_are_read_only_and_make_the_same_agent():
    def rate(left):
        return 1e-3 * left

    agent = fastrl.PPO("CartPole-v1", preset=False, learning_rate=rate, ent_coef="lin_0.1")
    settings = agent.settings
    found = [settings[name] for name in ("learning_rate", "ent_coef", "n_steps", "net_arch")]
    assert found == [rate, "lin_0.1", 256, (64, 64)]
    with pytest.raises(TypeError):
        settings["gamma"] = 0.5
    with pytest.raises(AttributeError):
        agent.settings = {}
    settings["env_kwargs"]["gravity"] = 1
    agent.update_settings(**agent.settings)
    assert agent.settings["env_kwargs"] == {}
    assert fastrl.PPO("CartPole-v1", **agent.settings).settings == agent.settings


@pytest.mark.parametrize(
    ("member", "changes", "message"),
    [
        ("ppo", {"net_arch": [4], "n_envs": 3}, "net_arch and n_envs cannot change"),
        ("ppo", {"n_steps": 8}, "n_steps cannot change"),
        ("ppo", {"variant": "ewma"}, "variant cannot change"),
        ("ppo", {"critic_learning_rate": 0.1}, "critic_learning_rate would change whether"),
        ("ppo", {"clip_range": -1}, "clip_range must be"),
        ("ppo", {"learning_rate": "function"}, "the function itself"),
        ("ppo", {"learning_rat": 1}, "did you mean learning_rate"),
        ("ppo", {"tau": 1}, "ppo has no setting tau"),
        ("ppo", {"desired_kl": 0.1, "learning_rate": 1}, "desired_kl adapts the learning rate"),
        ("acer", {"n_steps": 3}, "n_steps cannot change"),
        ("sac", {"buffer_size": 99}, "buffer_size cannot change"),
        ("sac", {"batch_size": 10**13}, "memory"),
    ],
)
def test_a_refusal_names_the_setting_and_changes_nothing(member, changes, message):
    agent, twin = make(member), make(member)
    with pytest.raises(fastrl.FastRLError, match=message):
        agent.update_settings(gamma=0.5, **changes)
    assert agent.settings == twin.settings
    assert same_tensors(state(train(agent)), state(train(twin)))


def test_a_change_without_effect_gets_a_warning(caplog):
    make("ppo").update_settings(ewma_decay=0.5)
    assert "ewma_decay has no effect, since the variant is clip" in caplog.text


def test_files_and_copies_have_the_changes(tmp_path):
    agent, file = make("sac"), tmp_path / "agent.safetensors"
    train(agent).save(file)
    agent.update_settings(learning_rate="lin_0.01", batch_size=5, ent_coef="auto_0.2")
    agent.save(file)
    twins = fastrl.load(file), copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))
    train(agent)
    for twin in twins:
        assert twin.settings == agent.settings
        assert same_tensors(state(train(twin)), state(agent))


def test_an_environment_may_change_settings_in_the_middle_of_an_interval():
    class Meddling(gymnasium.Wrapper):
        def step(self, action):
            if agents:
                agents.pop().update_settings(batch_size=5)
            return super().step(action)

    agents = []
    agent, between = (make("dqn", env_wrapper=Meddling) for _ in range(2))
    agents.append(agent)
    train(agent)
    between.learn(20).update_settings(batch_size=5)
    assert same_tensors(state(agent), state(between.learn(20)))


def test_the_budget_changes_only_between_runs():
    agent = make("ppo", learning_rate="lin_0.01")
    agent.update_settings(total_timesteps=4 * on_policy.ROWS)
    rates = [report["learning_rate"] for report in agent.iterate(2 * on_policy.ROWS)]
    assert rates == pytest.approx([0.01, 0.0075])
    with pytest.raises(fastrl.FastRLError, match="total_timesteps cannot change while"):
        agent.learn(1, lambda run, _: run.agent.update_settings(total_timesteps=10**6))


def test_a_run_resumes_with_what_a_callback_changed(tmp_path):
    def slow_down(run, report):
        run.agent.update_settings(learning_rate=1e-5)

    agent, run = make("ppo", total_timesteps=2 * on_policy.ROWS), tmp_path / "run"
    fastrl.train(agent, slow_down, run_dir=run, eval_episodes=0, quiet=True)
    assert fastrl_command(f"train --resume {run} --total-timesteps {3 * on_policy.ROWS}") == 0
    assert [row["learning_rate"] for row in read_rows(run)] == [3e-3, 1e-5, 1e-5]


@pytest.mark.parametrize("name", ["settings", "backend", "replay_buffer"])
def test_a_subclass_keeps_an_attribute_whose_name_is_now_a_property(name):
    class Own(fastrl.PPO):
        def __init__(self, env, **settings):
            setattr(self, name, "its own")
            super().__init__(env, **settings)

    settings = {"preset": False, "n_envs": 1, "n_steps": 8, "batch_size": 8}
    agent = Own("CartPole-v1", **settings).learn(8)
    assert getattr(agent, name) == getattr(copy.deepcopy(agent), name) == "its own"
    with pytest.raises(AttributeError, match=f"agent.{name} is read-only"):
        setattr(fastrl.PPO("CartPole-v1", **settings), name, "another")
