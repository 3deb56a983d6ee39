"""The settings of DQN and QR-DQN, which have Stable-Baselines3's and sb3-contrib's names."""

from dataclasses import dataclass

from fastrl._config.base import AgentSettings
from fastrl._config.fields import BOOLEAN, COUNT, fixed, number, revised, setting
from fastrl._config.off_policy import QUANTILE_COUNT, QLearningSettings
from fastrl._config.schedules import Coefficient


@dataclass(frozen=True, kw_only=True)
class DQNSettings(QLearningSettings):
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 1e-4)
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", 10.0)
    net_arch: tuple[int, ...] = revised(
        AgentSettings, "net_arch", (64, 64), "The sizes of the Q-network's hidden layers."
    )
    batch_size: int = revised(QLearningSettings, "batch_size", 32)
    tau: Coefficient = revised(QLearningSettings, "tau", 1.0)
    train_freq: int | tuple[int, str] = revised(QLearningSettings, "train_freq", 4)
    target_update_interval: int = setting(
        10_000,
        COUNT,
        "The number of timesteps, over all environment instances and MPI ranks, for each update of"
        " the target network.",
    )
    exploration_fraction: float = setting(
        0.1,
        number(0),
        "The fraction of training over which epsilon, the probability of a random action, falls"
        " linearly to its final value.",
    )
    exploration_initial_eps: float = setting(
        1.0, number(0, 1), "The probability of a random action at the start of training."
    )
    exploration_final_eps: float = setting(
        0.05, number(0, 1), "The probability of a random action after `exploration_fraction`."
    )
    double_q: bool = setting(
        False,
        BOOLEAN,
        "Use double Q-learning: the trained network chooses the TD target's next action, and the"
        " target network gives its value.",
    )
    dueling: bool = setting(
        False,
        BOOLEAN,
        "Give the Q-network a dueling head: a state value, plus each action's advantage, minus the"
        " mean advantage.",
    )

    critic_net_arch: tuple[int, ...] | None = fixed(None)
    log_std_init: float = fixed(0.0)
    central_critic: bool = fixed(False)
    state_key: str = fixed("state")
    normalize_state: bool | None = fixed(None)

    def epsilon_at(self, progress: float) -> float:
        """The probability of a random action, once the fraction `progress` of training is done."""
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        if progress >= self.exploration_fraction:
            return end
        return start + (end - start) * progress / self.exploration_fraction


@dataclass(frozen=True, kw_only=True)
class QRDQNSettings(DQNSettings):
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 5e-5)
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", None)
    exploration_fraction: float = revised(DQNSettings, "exploration_fraction", 0.005)
    exploration_final_eps: float = revised(DQNSettings, "exploration_final_eps", 0.01)
    n_quantiles: int = setting(
        200, QUANTILE_COUNT, "The number of quantiles of the return to estimate for each action."
    )

    @property
    def quantiles(self) -> int:
        return self.n_quantiles

    @property
    def adam_epsilon(self) -> float:  # type: ignore[override]
        """The paper's choice, which sb3-contrib follows."""
        return 0.01 / self.batch_size
