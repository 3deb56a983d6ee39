import behaviour_cloning
import custom_env
import custom_loss
import plain_loop
import pytest

import fastrl

from support.internals import backend_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]


def test_the_plain_loop_learns():
    assert plain_loop.train(25) > 120  # Chance is 22.


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|isinstance.treespec)")
@pytest.mark.parametrize(
    ("env", "rollouts", "goal"), [("CartPole-v1", 12, 100), ("Pendulum-v1", 32, -800)]
)
def test_the_lightning_module_learns(env, rollouts, goal):
    pytest.importorskip("pytorch_lightning")
    import lightning_ppo

    assert lightning_ppo.train(env, rollouts, enable_progress_bar=False) > goal


def test_the_custom_loss_changes_the_policy():
    plain, shy = (
        fastrl.PPO("CartPole-v1", loss=loss).learn(8192)
        for loss in (None, custom_loss.shy_of_the_left)
    )
    assert backend_of(shy).net == "native"
    assert (
        custom_loss.share_of_left_pushes(shy) == 0 < custom_loss.share_of_left_pushes(plain) - 0.2
    )


def test_cloning_gives_a_warm_start():
    agent = behaviour_cloning.new_agent()
    behaviour_cloning.clone(agent, *behaviour_cloning.demonstrate(10), steps=400)
    assert (
        fastrl.evaluate(agent, fastrl.envs.make("LunarLander-v3", 20), 20).mean > 100
    )  # Chance is about -180.


def test_the_custom_environment_is_solved():
    assert fastrl.evaluate(custom_env.train(), episodes=20).mean > -20  # Chance is about -400.
