"""The public agent classes. Each pairs an algorithm with its training loop."""

from fastrl._algos.acer import ACERAlgorithm
from fastrl._algos.dqn import DQNAlgorithm
from fastrl._algos.ppg import PPGAlgorithm
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._algos.sac import SACAlgorithm
from fastrl._algos.td3 import TD3Algorithm
from fastrl._algos.tqc import TQCAlgorithm
from fastrl._algos.trpo import TRPOAlgorithm
from fastrl._training.agent import Agent, spec_of
from fastrl._training.internals import AgentSpec
from fastrl._training.off_policy import OffPolicyTrainer
from fastrl._training.on_policy import OnPolicyTrainer


class PPO(Agent):
    """Proximal policy optimisation (Schulman et al. 2017).

    `variant` picks the clipped objective, an adaptive KL penalty, or PPO-EWMA.
    """

    _spec = AgentSpec("ppo", PPOAlgorithm, OnPolicyTrainer)


class A2C(Agent):
    """Advantage actor-critic (Mnih et al. 2016): one unclipped step on each rollout."""

    _spec = AgentSpec("a2c", PPOAlgorithm, OnPolicyTrainer)


class PPG(Agent):
    """Phasic policy gradient (Cobbe et al. 2020)."""

    _spec = AgentSpec("ppg", PPGAlgorithm, OnPolicyTrainer)


class TRPO(Agent):
    """Trust region policy optimisation (Schulman et al. 2015)."""

    _spec = AgentSpec("trpo", TRPOAlgorithm, OnPolicyTrainer)


class NPG(Agent):
    """The natural policy gradient (Kakade 2001): TRPO's step without its line search."""

    _spec = AgentSpec("npg", TRPOAlgorithm, OnPolicyTrainer)


class ACER(Agent):
    """Actor-critic with experience replay (Wang et al. 2016), for Discrete actions."""

    _spec = AgentSpec("acer", ACERAlgorithm, OffPolicyTrainer)


class DDPG(Agent):
    """The deep deterministic policy gradient (Lillicrap et al. 2015), for bounded Box actions."""

    _spec = AgentSpec("ddpg", TD3Algorithm, OffPolicyTrainer)


class TD3(Agent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded Box actions."""

    _spec = AgentSpec("td3", TD3Algorithm, OffPolicyTrainer)


class SAC(Agent):
    """Soft actor-critic (Haarnoja et al. 2018), for bounded Box actions."""

    _spec = AgentSpec("sac", SACAlgorithm, OffPolicyTrainer)


class TQC(Agent):
    """Truncated quantile critics (Kuznetsov et al. 2020), for bounded Box actions."""

    _spec = AgentSpec("tqc", TQCAlgorithm, OffPolicyTrainer)


class DQN(Agent):
    """The deep Q-network (Mnih et al. 2015), for Discrete actions.

    `double_q`, `dueling`, `prioritized_replay` and `n_steps` turn on its usual extensions.
    """

    _spec = AgentSpec("dqn", DQNAlgorithm, OffPolicyTrainer)


class QRDQN(Agent):
    """Quantile regression DQN (Dabney et al. 2018), for Discrete actions."""

    _spec = AgentSpec("qrdqn", DQNAlgorithm, OffPolicyTrainer)


AGENTS: dict[str, type[Agent]] = {
    spec_of(agent).algo: agent
    for agent in (PPO, A2C, PPG, TRPO, NPG, ACER, DDPG, TD3, SAC, TQC, DQN, QRDQN)
}
