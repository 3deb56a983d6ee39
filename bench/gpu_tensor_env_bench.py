"""PPO at the usual settings for legged robots, on an environment of tensors, against rsl_rl."""

import contextlib
import io
from importlib.metadata import version
from typing import Any

import gpu_race
import gymnasium
import harness
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from torch import Tensor

import fastrl

OBSERVATIONS, ACTIONS, EPISODE_STEPS = 48, 12, 1000
STEPS, EPOCHS, MINIBATCHES, HIDDEN, ACTIVATION = 24, 5, 4, [512, 256, 128], "elu"
# Each row has fastrl's name, rsl_rl's name and the value, which is rsl_rl's default.
COEFFICIENTS = (
    ("learning_rate", "learning_rate", 1e-3),
    ("desired_kl", "desired_kl", 0.01),
    ("gamma", "gamma", 0.99),
    ("gae_lambda", "lam", 0.95),
    ("clip_range", "clip_param", 0.2),
    ("vf_coef", "value_loss_coef", 1.0),
    ("ent_coef", "entropy_coef", 0.01),
    ("max_grad_norm", "max_grad_norm", 1.0),
)
# An untrained policy scores about -1.4.
LEARNT, BAR = -1.25, 2


class Targets(gymnasium.vector.VectorEnv):
    """Rewards actions that are near a function of the observation, which is new noise each step.

    It has a quadruped's sizes but costs almost nothing, so that the time is the learner's.
    """

    def __init__(self, count: int, device: str) -> None:
        self.num_envs, self.device = count, torch.device(device)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = Box(-torch.inf, torch.inf, (OBSERVATIONS,))
        # The bounds are wide, since fastrl clips actions to them and rsl_rl does not.
        self.single_action_space = Box(-100, 100, (ACTIONS,))
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.observations = torch.randn(count, OBSERVATIONS, device=device)
        self._errors, self._steps = torch.zeros(count, device=device), 0
        self._never = torch.zeros(count, dtype=torch.bool, device=device)
        # The time limits are staggered, as a simulator's are, so that every rollout bootstraps.
        last_steps = torch.arange(count, device=device) % EPISODE_STEPS
        self._time_outs = torch.arange(EPISODE_STEPS, device=device)[:, None] == last_steps

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        return self.observations, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        self._errors = (actions - self.observations[:, :ACTIONS].tanh()).square().mean(1)
        self.observations = torch.randn_like(self.observations)
        truncated = self._time_outs[self._steps % EPISODE_STEPS]
        self._steps += 1
        info = {"final_obs": self.observations}
        return self.observations, -self._errors, self._never, truncated, info

    def score(self) -> float:
        return -float(self._errors.mean())


class RslEnv:
    """The same environment, behind rsl_rl's `VecEnv` interface."""

    num_actions, max_episode_length = ACTIONS, EPISODE_STEPS

    def __init__(self, env: Targets) -> None:
        from tensordict import TensorDict

        self.num_envs, self.device, self.cfg = env.num_envs, env.device, {}
        self._env, self._tensordict = env, TensorDict

    def get_observations(self) -> Any:
        return self._tensordict({"policy": self._env.observations}, [self.num_envs], self.device)

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict]:
        _, rewards, _, truncated, _ = self._env.step(actions)
        return self.get_observations(), rewards, truncated, {"time_outs": truncated}


def fastrl_agent(env: Targets) -> Any:
    return fastrl.PPO(
        env,
        device=env.device.type,
        n_steps=STEPS,
        n_epochs=EPOCHS,
        batch_size=env.num_envs * STEPS // MINIBATCHES,
        net_arch=HIDDEN,
        activation=ACTIVATION,
        ortho_init=False,
        **{name: value for name, _, value in COEFFICIENTS},
    )


def rsl_contender(env: Targets, updates: int) -> gpu_race.Contender:
    from rsl_rl.runners import OnPolicyRunner

    model = {"class_name": "MLPModel", "hidden_dims": HIDDEN, "activation": ACTIVATION}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": EPOCHS,
            "num_mini_batches": MINIBATCHES,
            "schedule": "adaptive",
            # The two libraries clip the value loss differently, so neither clips it here.
            "use_clipped_value_loss": False,
            **{name: value for _, name, value in COEFFICIENTS},
        },
    }
    # It prints its networks. Without a folder, it spends no time on logs or checkpoints.
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(RslEnv(env), config, log_dir=None, device=env.device.type)

    def turn() -> gpu_race.Turn:
        before = gpu_race.steps_taken(runner.alg.optimizer)
        runner.learn(updates)
        return gpu_race.Turn(env.score(), gpu_race.steps_taken(runner.alg.optimizer) - before)

    return turn


def measure(device: str, *, tf32: bool, with_peer: bool) -> list[str]:
    """Prints the figures at one precision, and returns any reasons why they do not count."""
    # The flag is set before the agents are made, since a CUDA graph keeps its capture's precision.
    torch.backends.cuda.matmul.allow_tf32 = tf32
    n_envs, updates = (4096, 10) if device == "cuda" else (16, 1)
    steps, env = updates * n_envs * STEPS, Targets(n_envs, device)
    agent = fastrl_agent(env)
    contenders = {"fastrl": lambda: gpu_race.fastrl_turn(agent, steps)._replace(score=env.score())}
    if with_peer:
        contenders["rsl_rl"] = rsl_contender(Targets(n_envs, device), updates)

    results = gpu_race.race(contenders, device)
    precision = f"TF32 {'on' if tf32 else 'off'}"
    peers = {"rsl_rl": gpu_race.on_gpu(device, BAR)}
    gpu_race.report(f"{precision}, {n_envs:,} x {STEPS} steps", results, steps, peers)
    gpu_race.describe(agent.backend)
    gradient_steps = updates * EPOCHS * MINIBATCHES
    problems = gpu_race.problems(results, gradient_steps, gpu_race.on_gpu(device, LEARNT))
    return [f"with {precision}, {problem}" for problem in problems]


def main() -> None:
    work = (
        f"{'-'.join(map(str, HIDDEN))} {ACTIVATION}, {EPOCHS} epochs of {MINIBATCHES} minibatches"
    )
    device = gpu_race.start(__doc__, f"PPO, {work}; the score is the last step's mean reward")
    if with_peer := harness.peer("rsl_rl.runners") is not None:
        print(f"rsl_rl {version('rsl-rl-lib')}, without torch.compile, as is its default")
    problems = [measure(device, tf32=tf32, with_peer=with_peer) for tf32 in (False, True)]
    gpu_race.conclude([problem for found in problems for problem in found])


if __name__ == "__main__":
    main()
