"""Which of a user's modules run natively, and that none ever computes something else there."""

import logging
import random
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from fastrl import PPO, SAC, TD3, TRPO, FastRLError
from fastrl._models.networks import tracing

from support.references import assert_close
from support.rich_envs import MIXED, Rich

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"n_envs": 2, "n_steps": 16, "batch_size": 16, "n_epochs": 2, "preset": False}
SETTINGS = {"gain": 1.0}
KEPT = []


class Own(nn.Module):
    """A module whose `forward` is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.pair, self.function, self.gain, self.calls = nn.Linear(2, 4), function, 1.0, 0
        self.register_buffer("step", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def adds_in_place_to_a_tensor_with_another_name(self, x):
    h = self.first(x) * 1
    other_name = h
    h += self.second(other_name.clone())
    return h + other_name


def changes_a_view_in_place(self, x):
    h = self.first(x)
    h[:, :3].relu_()
    return h


def skips_the_gradient(self, x):
    with torch.no_grad():
        h = self.first(x)
    return self.second(h)


def counts_its_calls(self, x):
    self.calls += 1
    return self.first(x)


def keeps_its_features(self, x):
    KEPT.append(h := self.first(x))
    return h


def swallows_errors(self, x):
    try:
        return self.first(x).sin()
    except Exception:
        return self.first(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(4, 8)
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


def with_a_gradient_hook():
    layer = nn.Linear(4, 8)
    layer.weight.register_hook(lambda gradient: 0 * gradient)
    return layer


def own(function):
    return partial(Own, function)


NATIVE = {
    "sequential": lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU()),
    "in place": lambda: nn.Sequential(nn.Linear(4, 8), nn.SiLU(inplace=True), nn.Dropout(0.0)),
    "frozen": lambda: nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Tanh()),
    "no layers": nn.Identity,
    "residual": own(lambda m, x: (h := m.first(x)) + m.second(functional.gelu(m.norm(h)))),
    "reshapes": own(lambda m, x: m.pair(x.view(x.size(0), 2, 2)).tanh().reshape(x.shape[0], -1)),
    "scales": own(lambda m, x: 2 * torch.sigmoid(m.first(x.float() / 255))),
    "dueling": own(lambda m, x: (h := m.first(x))[:, :1] + h - h.mean(-1, keepdim=True)),
    "pooling": own(lambda m, x: m.pair(x.view(-1, 2, 2)).tanh().mean(dim=1)),
    "+=": own(adds_in_place_to_a_tensor_with_another_name),
    "view": own(changes_a_view_in_place),
}
ON_TORCH = {
    "hook": (hooked, r"encoder \(Linear\) has a hook"),
    "gradient hook": (with_a_gradient_hook, "encoder.weight has a hook"),
    "subclass": (partial(Doubled, 4, 8), r"\(Doubled\) overrides the forward of Linear"),
    "layer": (lambda: nn.Sequential(nn.Linear(4, 8), nn.Mish()), r"encoder.1 \(Mish\) uses mish"),
    "batch norm": (partial(nn.BatchNorm1d, 4), r"encoder \(BatchNorm1d\)"),
    "dropout": (lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1)), "uses dropout"),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 8)), "encoder"),
    "data": (own(lambda m, x: m.first(x if x[:, 0].sum() > 0 else -x)), r"\(Own\) uses sum"),
    "buffer": (own(lambda m, x: m.first(-x if m.step else x)), "control flow"),
    "batch size": (own(lambda m, x: m.first(x if x.shape[0] < 20 else -x)), "number of samples"),
    "len": (own(lambda m, x: m.first(x if len(x) < 20 else -x)), "uses len"),
    "mode": (own(lambda m, x: m.first(x) * (2 if m.training else 1)), "in training"),
    "chance": (own(lambda m, x: m.first(x if random.random() < 0.99 else -x)), "draws random"),
    "mixing": (own(lambda m, x: m.first(x.transpose(0, 1).reshape(-1, 4))), "mixes the samples"),
    "batch mean": (own(lambda m, x: m.first(x - x.mean(0))), "mean over the samples"),
    "product": (own(lambda m, x: m.first(x * x)), "other than a constant"),
    "detach": (own(lambda m, x: m.second(m.first(x).detach())), "uses detach"),
    "no_grad": (own(skips_the_gradient), "no_grad"),
    "own backward": (own(lambda m, x: Reverse.apply(m.first(x))), "backward pass of its own"),
    "counter": (own(counts_its_calls), "changes its own attributes"),
    "kept": (own(keeps_its_features), "keeps a tensor"),
    "caught": (own(swallows_errors), "uses sin"),
}


def both_backends(make_agent):
    """Agents that start alike. Each comes with the modules that it was given."""
    agents = []
    for backend in ("auto", "torch"):
        torch.manual_seed(0)
        agents.append(make_agent(net_backend=backend))
    return agents


def with_encoder(make_encoder, **settings):
    encoder = make_encoder()
    return PPO("CartPole-v1", encoder=encoder, **QUICK, **settings), encoder


def assert_same_weights(agent, reference):
    expected = reference.state_dict()
    for name, tensor in agent.state_dict().items():
        assert_close(tensor, expected[name], 1e-4, 1.0)


@pytest.mark.parametrize("name", NATIVE)
def test_a_lowered_encoder_trains_in_place_as_it_does_on_torch(name):
    (agent, encoder), (reference, _) = both_backends(partial(with_encoder, NATIVE[name]))
    before = {key: tensor.clone() for key, tensor in encoder.named_parameters()}
    assert_same_weights(agent.learn(96), reference.learn(96))
    paths = {key: agent.backend[key] for key in ("net_backend", "collector", "update", "fallbacks")}
    assert list(paths.values()) == ["native", "fused", "fused", []]
    for key, tensor in encoder.named_parameters():
        assert tensor.equal(agent.state_dict()[f"encoder.{key}"])
        assert tensor.equal(before[key]) == reference.state_dict()[f"encoder.{key}"].equal(
            before[key]
        )


@pytest.mark.parametrize("name", ON_TORCH)
def test_anything_else_stays_on_torch_and_is_named(name):
    make_encoder, reason = ON_TORCH[name]
    (agent, _), (reference, _) = both_backends(partial(with_encoder, make_encoder))
    assert agent.backend["net_backend"] == "torch"
    assert agent.backend["fallbacks"][0].startswith("encoder= rules out")
    for key, tensor in reference.state_dict().items():
        assert agent.state_dict()[key].equal(tensor), "the trace changed the module"
    with pytest.raises(FastRLError, match=f"net_backend native cannot be used: .*{reason}"):
        with_encoder(make_encoder, net_backend="native")


def test_an_actor_that_changes_the_critics_input_stays_on_torch():
    actor = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2))
    critic = Own(lambda m, x: m.first(x.clone())[:, 0])
    agent = PPO("CartPole-v1", actor=actor, critic=critic, **QUICK)
    assert agent.backend["net_backend"] == "torch"


def test_a_wrong_translation_is_caught_on_first_use(monkeypatch):
    monkeypatch.setattr(tracing._Tracer, "_on_gelu", tracing._Tracer._on_silu, raising=True)
    encoder = own(lambda m, x: functional.gelu(m.first(x)))
    assert "differed" in with_encoder(encoder)[0].backend["fallbacks"][0]


CHANGES = {
    "hook": lambda m: m.first.register_forward_hook(lambda module, inputs, output: -output),
    "attribute": lambda m: setattr(m, "gain", 3.0),
    "global": lambda m: SETTINGS.update(gain=3.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_changes_during_training_moves_to_torch(change, monkeypatch, caplog):
    encoder = own(lambda m, x: m.first(x) * (m.gain * SETTINGS["gain"]))
    agents = both_backends(partial(with_encoder, encoder))
    assert agents[0][0].backend["net_backend"] == "native"
    for agent, module in agents:
        monkeypatch.setitem(SETTINGS, "gain", 1.0)
        for update, _ in enumerate(agent.iterate(128)):
            if update == 1:
                CHANGES[change](module)
    assert_same_weights(agents[0][0], agents[1][0])
    assert [agents[0][0].backend[key] for key in ("net_backend", "collector")] == [
        "torch",
        "python",
    ]
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "run on torch from now on" in warning


def test_predict_and_value_follow_a_change_at_once():
    agents = both_backends(partial(with_encoder, own(lambda m, x: m.first(x) * m.gain)))
    results = []
    for agent, encoder in agents:
        encoder.gain, observations = -3.0, torch.linspace(-1, 1, 40).view(10, 4).numpy()
        results.append(
            (agent.predict(observations)[0].tolist(), agent.value(observations).tolist())
        )
    assert results[0] == results[1]


def test_a_change_to_a_torch_layer_is_seen_and_a_harmless_one_is_not():
    agent, encoder = with_encoder(lambda: nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU()))
    encoder.note = "a label of the user's"
    assert agent.learn(32).backend["net_backend"] == "native"
    encoder[1].negative_slope = 0.5
    assert agent.learn(32).backend["net_backend"] == "torch"


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_change_to_which_weights_are_trained_is_refused(backend, is_trained):
    encoder = nn.Linear(4, 8).requires_grad_(is_trained)
    agent = PPO("CartPole-v1", encoder=encoder, net_backend=backend, **QUICK).learn(32)
    encoder.bias.requires_grad_(not is_trained)
    change = "was frozen" if is_trained else "became trainable"
    with pytest.raises(FastRLError, match=f"encoder.bias {change}.*load_state_dict"):
        agent.learn(32)


def test_each_part_of_a_dict_observation_reaches_its_own_layer():
    class ByKey(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({"a": nn.Linear(4, 3), "b": nn.Linear(6, 5)})

        def forward(self, observation):
            return torch.cat([self.layers[key](x) for key, x in observation.items()], 1)

    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(-1, 1, (3,)))
    agent, reference = both_backends(
        lambda **backend: PPO(
            partial(Rich, space, MIXED), encoder=ByKey(), frame_stack=2, **QUICK, **backend
        )
    )
    assert agent.backend["net_backend"] == "native"
    assert_same_weights(agent.learn(64), reference.learn(64))


class QFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(9, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, features, actions):
        return self.layers(torch.cat([features, actions], dim=-1)).squeeze(-1)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_off_policy_modules_train_as_they_do_on_torch(algorithm):
    def make(**backend):
        encoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU())
        settings = {"n_envs": 1, "learning_starts": 20, "batch_size": 8, "net_arch": [8]}
        return algorithm(
            "Pendulum-v1", encoder=encoder, critic=QFunction(), preset=False, **settings, **backend
        )

    agent, reference = both_backends(make)
    assert agent.backend["net_backend"] == "native"
    assert_same_weights(agent.learn(40), reference.learn(40))


@pytest.mark.parametrize(
    "settings", [{"rnn": "lstm"}, {"rnn": "gru", "critic_learning_rate": 1e-3}], ids=str
)
def test_a_recurrent_agent_trains_as_it_does_on_torch(settings):
    make = partial(PPO, "CartPole-v1", rnn_size=8, sequence_length=5, **QUICK, **settings)
    agent, reference = both_backends(make)
    assert agent.backend["collector"] == "fused"
    assert_same_weights(agent.learn(96), reference.learn(96))


def test_trpo_takes_the_same_step_through_a_lowered_actor():
    def make(**backend):
        actor = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 2))
        settings = {"n_envs": 2, "n_steps": 64, "cg_max_steps": 3, "preset": False}
        return TRPO("CartPole-v1", actor=actor, **settings, **backend)

    agent, reference = both_backends(make)
    assert agent.backend["net_backend"] == "native"
    assert_same_weights(agent.learn(128), reference.learn(128))
