"""The public agents: each pairs an algorithm with a loop, under the name of its settings."""

from fastrl._algos.acer import ACERAlgorithm
from fastrl._algos.ppg import PPGAlgorithm
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._algos.sac import SACAlgorithm
from fastrl._algos.td3 import TD3Algorithm
from fastrl._algos.trpo import TRPOAlgorithm
from fastrl._models.policy import QPolicy
from fastrl._training.agent import Agent
from fastrl._training.off_policy import OffPolicyTrainer
from fastrl._training.on_policy import OnPolicyTrainer


class PPO(Agent):
    """Proximal policy optimisation (Schulman et al. 2017).

    `variant` picks the clipped objective, an adaptive KL penalty, or PPO-EWMA.

    Args:
        env: a Gymnasium id (or `module:Id`), a function that returns a `gymnasium.Env`, one
            `Env`, or a `gymnasium.vector.VectorEnv`; or PettingZoo's id, function or environment.
        encoder, actor, critic: your own `torch.nn.Module`s in place of the built-in MLPs. They
            are trained in place.
        settings: those that `fastrl train --help` lists, with underscores. They override the
            environment's preset, which overrides the defaults.
    """

    _name = "ppo"
    _algorithm_type, _trainer_type = PPOAlgorithm, OnPolicyTrainer


class A2C(Agent):
    """Advantage actor-critic (Mnih et al. 2016): one unclipped step on each rollout.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "a2c"
    _algorithm_type, _trainer_type = PPOAlgorithm, OnPolicyTrainer


class PPG(Agent):
    """Phasic policy gradient (Cobbe et al. 2020).

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "ppg"
    _algorithm_type, _trainer_type = PPGAlgorithm, OnPolicyTrainer


class TRPO(Agent):
    """Trust region policy optimisation (Schulman et al. 2015).

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "trpo"
    _algorithm_type, _trainer_type = TRPOAlgorithm, OnPolicyTrainer


class NPG(Agent):
    """The natural policy gradient (Kakade 2001): TRPO's step without its line search.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "npg"
    _algorithm_type, _trainer_type = TRPOAlgorithm, OnPolicyTrainer


class ACER(Agent):
    """Actor-critic with experience replay (Wang et al. 2016), for Discrete actions.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "acer"
    _algorithm_type, _trainer_type = ACERAlgorithm, OffPolicyTrainer


class DDPG(Agent):
    """The deep deterministic policy gradient (Lillicrap et al. 2015), for bounded Box actions.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "ddpg"
    _policy_type = QPolicy
    _algorithm_type, _trainer_type = TD3Algorithm, OffPolicyTrainer


class TD3(Agent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded Box actions.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "td3"
    _policy_type = QPolicy
    _algorithm_type, _trainer_type = TD3Algorithm, OffPolicyTrainer


class SAC(Agent):
    """Soft actor-critic (Haarnoja et al. 2018), for bounded Box actions.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "sac"
    _policy_type = QPolicy
    _algorithm_type, _trainer_type = SACAlgorithm, OffPolicyTrainer


AGENTS: dict[str, type[Agent]] = {
    agent._name: agent for agent in (PPO, A2C, PPG, TRPO, NPG, ACER, DDPG, TD3, SAC)
}
