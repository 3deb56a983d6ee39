"""Small agents of every on-policy algorithm."""

from itertools import islice

import fastrl

from support.internals import policy_of

SMALL = {"preset": False, "n_envs": 4, "n_steps": 32, "net_arch": [8], "max_episode_steps": 25}
ROWS = 128
ENVS = ("CartPole-v1", "Pendulum-v1")
NORMALIZED = dict.fromkeys(("normalize_obs", "normalize_reward", "normalize_value"), True)
_PPO = {"batch_size": 48, "n_epochs": 2, "learning_rate": 3e-3}
_TRPO = {"batch_size": 48, "n_critic_updates": 2, "cg_max_steps": 4}
MEMBERS = {
    "ppo": (fastrl.PPO, _PPO),
    "kl_penalty": (fastrl.PPO, {**_PPO, "variant": "kl_penalty", "kl_penalty_target": 1e-4}),
    "ewma": (fastrl.PPO, {**_PPO, "variant": "ewma", "clip_range": 0.01}),
    "ppg": (fastrl.PPG, {**_PPO, "n_policy_updates": 2, "n_aux_epochs": 2}),
    "a2c": (fastrl.A2C, {}),
    "trpo": (fastrl.TRPO, _TRPO),
    "npg": (fastrl.NPG, _TRPO),
}


class Listener(fastrl.Callback):
    def __init__(self):
        self.episodes = []

    def on_episode_end(self, run, episode):
        self.episodes.append(episode)

    @property
    def steps(self):
        """For a `Telling`: each episode's instance, its length, and the steps until its end."""
        return [(e.env_index, e.length, e.info["steps"]["taken"]) for e in self.episodes]


def make(member, env="CartPole-v1", **settings):
    kind, own = MEMBERS[member]
    settings = {**SMALL, **own, **settings}
    if settings.get("batch_episodes"):
        del settings["n_steps"]
    return kind(env, **settings)


def updates(agent, count=1):
    return list(islice(agent.iterate(ROWS * 10**6), count))


def in_float64(agent):
    """The agent's weights, as float64 autograd leaves for a reference computation."""
    trained = {n for net in policy_of(agent).networks for n in net.by_name(net.parameters)}
    return {n: w.double().requires_grad_(n in trained) for n, w in agent.state_dict().items()}


def rows_of(rollout, *names):
    return [rollout.buffer[name].flatten(0, 1).double() for name in names]
