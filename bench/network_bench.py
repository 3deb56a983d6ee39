"""Times PPO with a user's encoder, with recurrent layers and with stacked frames, on one core."""

from functools import partial
from typing import Any

import harness
import numpy as np
import torch
import trainers
from compiled_env_bench import CartPole
from gymnasium.spaces import Box
from torch import nn

import fastrl
from fastrl._training.agent import internals_of

ENV = "CartPole-v1"
ONE_CORE = {"threads": 1, "preset": False, "device": "cpu"}
RECURRENT = {"n_steps": 128, "batch_size": 128}
WIDTH = 64


def encoder(inputs: int = 4) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()),
        *(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()),
    )


def check_against_torch(name: str, has_encoder: bool = False, **settings: Any) -> None:
    """Exits unless one update gives the same weights on both backends."""
    weights = {}
    for backend in ("native", "torch"):
        torch.manual_seed(0)
        modules = {"encoder": encoder()} if has_encoder else {}
        given = {**ONE_CORE, "n_steps": 128, "n_epochs": 1, **settings, **modules}
        agent = fastrl.PPO(ENV, net_backend=backend, **given).learn(1024)
        weights[backend] = torch.cat([tensor.flatten() for tensor in agent.state_dict().values()])
    harness.check(name, weights["native"], weights["torch"], 1e-4)


def one_update(agent: fastrl.PPO) -> tuple[harness.Work, float]:
    """Returns a function that learns from one rollout again and again, and its flops.

    Only matrix products count: two flops for each weight forwards, and four backwards.
    """
    inner = internals_of(agent)
    trainer, settings = inner.trainer, inner.settings
    collector = trainer.open(inner.require_env_factory())
    rollout = trainer._postprocess(collector.collect())
    weights = sum(tensor.numel() for tensor in agent.state_dict().values() if tensor.ndim == 2)
    flops = 6 * weights * settings.passes * len(rollout.indices)
    return partial(trainer.algorithm.update, rollout, 0.0), flops


def encoder_against_stable_baselines3() -> None:
    if not harness.peer("stable_baselines3"):
        return
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, WIDTH)
            self.layers = encoder()

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.layers(observations)

    match = trainers.Match(
        n_envs=8,
        fastrl_settings={"encoder": encoder(), "net_backend": "native"},
        peer_settings={"policy_kwargs": {"features_extractor_class": Extractor}},
    )
    print("\nA LayerNorm and GELU encoder", end="")
    trainers.race(ENV, "native", {"n_steps": 512, "batch_size": 64}, 6, 50, 20, match)


def encoder_against_the_built_in_mlp() -> None:
    settings = {**ONE_CORE, "n_steps": 256, "batch_size": 64, "learning_rate": 1e-6}
    updates = {
        "built-in": one_update(fastrl.PPO(ENV, **settings)),
        "encoder": one_update(fastrl.PPO(ENV, encoder=encoder(), net_backend="native", **settings)),
    }
    seconds = harness.race({name: work for name, (work, _) in updates.items()})
    plain, own = (flops / seconds[name] / 1e9 for name, (_, flops) in updates.items())
    share = 100 * own / plain
    print(f"\nThe update at batch 64: {own:.0f} GFLOP/s with the encoder, {plain:.0f} without")
    print(f"  {share:.0f}% of the built-in MLP's rate{harness.verdict(share, 70, unit='%')}")


def lstm_against_sb3_contrib(size: int, turns: int, bar: float | None) -> None:
    """The peer's sequences end only with an episode, rollout or minibatch, and so do fastrl's."""
    match = trainers.Match(
        peers=("sb3_contrib",),
        n_envs=8,
        peer_algo=("RecurrentPPO", "MlpLstmPolicy"),
        fastrl_settings={"rnn": "lstm", "rnn_size": size, "sequence_length": 128},
        peer_settings={"policy_kwargs": {"lstm_hidden_size": size}},
    )
    print(f"\nLSTMs of {size}", end="")
    trainers.race(ENV, "native", RECURRENT, turns, 30, bar, match)


def recurrent_update(kind: str, size: int, length: int) -> tuple[harness.Work, float]:
    """Pendulum's episodes outlast a rollout, so its sequences are as long as they may be."""
    settings = {"rnn": kind, "rnn_size": size, "sequence_length": length, "learning_rate": 1e-6}
    return one_update(fastrl.PPO("Pendulum-v1", **ONE_CORE, **RECURRENT, **settings))


def gru_against_lstm() -> None:
    seconds = harness.race({kind: recurrent_update(kind, 64, 128)[0] for kind in ("gru", "lstm")})
    harness.report("An update with 64 units, in sequences of 128", seconds, {"lstm": 1})


def large_lstm_against_sgemm() -> None:
    print("\nThe update with LSTMs of 256, at batch 128")
    for length, bar in ((32, 70), (128, None)):
        line = harness.against_sgemm(*recurrent_update("lstm", 256, length), bar)[1]
        print(f"  sequences of {length}: {line}")


class WideCartPole(CartPole):
    """Its observation is as wide as four frames."""

    observation_space = Box(-np.inf, np.inf, (16,))

    def observe(self) -> tuple[float, ...]:
        frame = (self.position, self.speed, self.angle, self.spin)
        return frame + frame + frame + frame


def stacked_frames_against_plain() -> None:
    collections = {}
    for name, env, frames in (("stacked", CartPole, 4), ("plain", WideCartPole, 1)):
        agent = fastrl.PPO(env, n_envs=16, n_steps=512, frame_stack=frames, **ONE_CORE)
        if agent.backend["collector"] != "fused":
            raise SystemExit(f"this needs the compiled collector: {agent.backend['fallbacks']}")
        inner = internals_of(agent)
        collections[name] = inner.trainer.open(inner.require_env_factory()).collect
    seconds = harness.race(collections)
    share = 100 * seconds["plain"] / seconds["stacked"]
    print(f"\nCollection with frame_stack=4: {16 * 512 / seconds['stacked']:,.0f} steps/s")
    print(
        f"  {share:.0f}% of the rate for a plain observation{harness.verdict(share, 80, unit='%')}"
    )


def main() -> None:
    harness.start("Networks beyond the built-in MLP, one thread")
    check_against_torch("the encoder", has_encoder=True)
    check_against_torch("stacked frames", frame_stack=4)
    for kind, size in (("lstm", 64), ("gru", 64), ("lstm", 256)):
        check_against_torch(f"{kind} {size}", rnn=kind, rnn_size=size, batch_size=128)
    encoder_against_stable_baselines3()
    encoder_against_the_built_in_mlp()
    lstm_against_sb3_contrib(64, 12, 30)
    lstm_against_sb3_contrib(256, 6, None)
    gru_against_lstm()
    large_lstm_against_sgemm()
    stacked_frames_against_plain()


if __name__ == "__main__":
    main()
