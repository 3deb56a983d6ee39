"""The public agents: each pairs an algorithm with its settings."""

from fastrl._agent import Agent
from fastrl._algos.ppg import PPGAlgorithm
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._algos.trpo import TRPOAlgorithm
from fastrl._settings.ppo import A2CSettings, PPGSettings, PPOSettings
from fastrl._settings.trpo import NPGSettings, TRPOSettings


class PPO(Agent):
    """Proximal policy optimisation (Schulman et al. 2017).

    `variant` picks the clipped objective, an adaptive KL penalty, or PPO-EWMA.

    Args:
        env: a Gymnasium id (or `module:Id`), a function that returns a `gymnasium.Env`, one
            `Env`, or a `gymnasium.vector.VectorEnv`.
        encoder, actor, critic: your own `torch.nn.Module`s in place of the built-in MLPs. They
            are trained in place.
        settings: those that `fastrl train --help` lists, with underscores. They override the
            environment's preset, which overrides the defaults.
    """

    _name = "ppo"
    _settings: PPOSettings

    def _make_algorithm(self) -> PPOAlgorithm:
        return PPOAlgorithm(self._policy, self._settings, self._backends.threads)


class A2C(Agent):
    """Advantage actor-critic (Mnih et al. 2016): one unclipped step on each rollout.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "a2c"
    _settings: A2CSettings

    def _make_algorithm(self) -> PPOAlgorithm:
        return PPOAlgorithm(self._policy, self._settings, self._backends.threads)


class PPG(Agent):
    """Phasic policy gradient (Cobbe et al. 2020).

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "ppg"
    _settings: PPGSettings

    def _make_algorithm(self) -> PPGAlgorithm:
        return PPGAlgorithm(self._policy, self._settings, self._backends.threads)


class TRPO(Agent):
    """Trust region policy optimisation (Schulman et al. 2015).

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "trpo"
    _settings: TRPOSettings

    def _make_algorithm(self) -> TRPOAlgorithm:
        return TRPOAlgorithm(self._policy, self._settings, self._backends.threads)


class NPG(Agent):
    """The natural policy gradient (Kakade 2001): TRPO's step without its line search.

    It takes the arguments of `PPO`, with settings of its own.
    """

    _name = "npg"
    _settings: NPGSettings

    def _make_algorithm(self) -> TRPOAlgorithm:
        return TRPOAlgorithm(self._policy, self._settings, self._backends.threads)


AGENTS: dict[str, type[Agent]] = {agent._name: agent for agent in (PPO, A2C, PPG, TRPO, NPG)}
