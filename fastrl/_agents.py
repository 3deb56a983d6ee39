"""The public agents: each pairs an algorithm with its settings."""

from fastrl._agent import Agent
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._settings.ppo import PPOSettings


class PPO(Agent):
    """Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

    Args:
        env: a Gymnasium id (or `module:Id`), a function that returns a `gymnasium.Env`, one
            `Env`, or a `gymnasium.vector.VectorEnv`.
        encoder, actor, critic: your own `torch.nn.Module`s in place of the built-in MLPs. They
            are trained in place.
        settings: those that `fastrl train --help` lists, with underscores. They override the
            environment's preset, which overrides the defaults.
    """

    _name = "ppo"
    _settings_type = PPOSettings
    _settings: PPOSettings

    def _make_algorithm(self) -> PPOAlgorithm:
        return PPOAlgorithm(self._policy, self._settings, self._backends.threads)


AGENTS: dict[str, type[Agent]] = {agent._name: agent for agent in (PPO,)}
