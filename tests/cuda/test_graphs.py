"""torch's layers as CUDA graphs. Without a GPU, support/cuda_graphs.py imitates those."""

from functools import partial

import pytest
import torch
from torch import nn

from fastrl.ops._graph import SWITCH

from support import off_policy, on_policy, rich_envs
from support.cuda_graphs import ImitatedGraphs
from support.internals import snapshot_of
from support.on_device import make
from support.toy_envs import same_tensors


class Counted:
    def __init__(self, api):
        self.warm_up, self._api, self.captures = api.warm_up, api, 0

    def capture(self, steps):
        replays = self._api.capture(steps)
        self.captures += 1
        return replays


@pytest.fixture
def graphs(compiled_gpu, monkeypatch):
    api = Counted(compiled_gpu.graph_api or ImitatedGraphs())
    monkeypatch.setattr(compiled_gpu, "graph_api", api)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return api


def graphed_and_eager(monkeypatch, make_agent, train=lambda agent: agent.learn(256)):
    """Trains an agent with graphs and one without, and requires the same result of both."""
    torch.manual_seed(0)
    graphed = train(make_agent())
    monkeypatch.setenv(SWITCH, "0")
    torch.manual_seed(0)
    eager = train(make_agent())
    assert f"{SWITCH}=0 rules out CUDA graphs." in eager.backend["fallbacks"]
    tensors = snapshot_of(graphed).tensors, snapshot_of(eager).tensors
    if graphed.backend["device"] == "cpu":
        assert same_tensors(*tensors)
    torch.testing.assert_close(*tensors, rtol=1e-3, atol=1e-4)
    return graphed


def normalizing_encoder():
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.GELU(), nn.LayerNorm(6))


ON_POLICY = {
    "a wide network": lambda: ("CartPole-v1", {"net_arch": [130, 100], "target_kl": 0.01}),
    "schedules": lambda: (
        "Pendulum-v1",
        {
            "net_backend": "torch",
            "clip_range": "lin_0.1",
            "learning_rate": "lin_0.01",
            **on_policy.NORMALIZED,
        },
    ),
    "own module": lambda: ("Pendulum-v1", {"encoder": normalizing_encoder()}),
    "own loss": lambda: ("CartPole-v1", {"loss": lambda outputs, batch, loss: 2 * loss}),
    "images": lambda: (partial(rich_envs.Rich, rich_envs.IMAGE), {}),
    "recurrent": lambda: ("CartPole-v1", {"rnn": "gru", "rnn_size": 4}),
}


@pytest.mark.parametrize("case", ON_POLICY)
def test_graphs_change_no_result_of_ppo(compiled_gpu, graphs, monkeypatch, caplog, case):
    def make_agent():
        env, settings = ON_POLICY[case]()
        return make(compiled_gpu, env, n_envs=4, batch_size=24, **settings)

    graphed_and_eager(monkeypatch, make_agent)
    assert graphs.captures > 0 and not any("graph" in line for line in caplog.messages)


@pytest.mark.parametrize("member", ["ewma", "ppg", "trpo", *off_policy.MEMBERS])
def test_graphs_change_no_result_of_the_other_algorithms(
    compiled_gpu, graphs, monkeypatch, caplog, member
):
    maker = off_policy.make if member in off_policy.MEMBERS else on_policy.make
    settings = {"device": str(compiled_gpu.device), "net_backend": "torch", "normalize_obs": True}
    steps = 60 if member in off_policy.MEMBERS else 384
    graphed_and_eager(monkeypatch, partial(maker, member, **settings), lambda a: a.learn(steps))
    assert graphs.captures > 0 and not any("graph" in line for line in caplog.messages)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 5)
        self.factor = 1.0

    def forward(self, inputs):
        return self.factor * super().forward(inputs)


class Branching(Scaled):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Counting(Scaled):
    def forward(self, inputs):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(inputs)


def hooked():
    module = Scaled()
    module.register_forward_hook(lambda module, inputs, output: output.tanh())
    return module


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [(Branching, "synchronizing"), (Counting, "its own attributes"), (hooked, "hooks")],
)
def test_a_module_that_cannot_be_captured_runs_eagerly_with_one_warning(
    compiled_gpu, graphs, monkeypatch, caplog, encoder, cause
):
    agent = graphed_and_eager(
        monkeypatch, lambda: make(compiled_gpu, "Pendulum-v1", n_envs=4, encoder=encoder())
    )
    (warning,) = caplog.messages
    assert "capture failed" in warning and cause in warning
    assert cause in agent.backend["fallbacks"][-1]


def test_a_module_that_a_callback_changes_is_captured_again(compiled_gpu, graphs, monkeypatch):
    def make_agent():
        encoders.append(Scaled())
        return make(compiled_gpu, "Pendulum-v1", n_envs=4, batch_size=16, encoder=encoders[-1])

    def train(agent):
        agent.learn(128)
        captures.append(graphs.captures)
        encoders[-1].factor = 0.5
        return agent.learn(128)

    encoders, captures = [], []
    agent = graphed_and_eager(monkeypatch, make_agent, train)
    assert 0 < captures[0] < graphs.captures
    assert not any("graph" in sentence for sentence in agent.backend["fallbacks"])


def test_tf32_follows_torchs_flag(compiled_gpu, graphs):
    agent = make(compiled_gpu, "CartPole-v1", n_envs=4, net_backend="torch").learn(64)
    captures, matmul = graphs.captures, torch.backends.cuda.matmul
    assert matmul.fp32_precision != "tf32"
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        agent.learn(64)
        assert graphs.captures > captures and matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
