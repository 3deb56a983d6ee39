"""Every binding, with each argument spoilt in turn: always an exception, never a crash."""

import ctypes

import numpy as np
import pytest
import torch

from fastrl import FastRLError
from fastrl._envs.native.registry import NATIVE_ENVS
from fastrl._utils.extension import core


def floats(*shape):
    return torch.zeros(shape)


def doubles(*shape):
    return torch.zeros(shape, dtype=torch.float64)


def longs(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def ring():
    return [longs(2), longs(3), ints(8), floats(8)]


HEADS = {"log_std": 0, "policy": 2, "value": 3}
COEFFICIENTS = (0.2, 0.2, 0.5, 0.0, True, (), 1)
UNSCALED = (None, None, None, (3, 0, 0), None, 1)


def small_graph(parameters):
    """A log_std, and a hidden layer of 4 that feeds a policy of 2 and a value."""
    graph, pieces = core.Graph(3, parameters), parameters.split([2, 12, 4, 8, 2, 4, 1])
    graph.add_bias(pieces[0])
    graph.add_dense(core.INPUT, pieces[1].view(4, 3), pieces[2], "tanh")
    graph.add_dense(1, pieces[3].view(2, 4), pieces[4], "none")
    graph.add_dense(1, pieces[5].view(1, 4), pieces[6], "none")
    return graph


def small_network(heads=HEADS, gradients=None):
    gradients = floats(33) if gradients is None else gradients
    return core.Network(small_graph(floats(33)), heads, gradients, *UNSCALED)


def recurrent_graph(first_state=3):
    parameters = floats(42)
    graph, pieces = core.Graph(3, parameters), parameters.split([18, 12, 6, 6])
    weights = (pieces[0].view(6, 3), pieces[1].view(6, 2), *pieces[2:])
    graph.add_recurrent(core.INPUT, "gru", first_state, *weights)
    return graph


def policy_inputs_arguments(steps=None):
    """Stacks of two frames of 3, and a hidden state of 2."""
    steps = steps or env_arguments()
    vectors = core.EnvBuffers(*floats(2, 4, 8), *steps[2:])
    return [core.EnvBuffers(*steps), vectors, floats(4, 2, 3), 0, 0, [], [(6, floats(4, 2))]]


def batch_arguments(gaussian):
    actions, masks = (floats(6, 2), None) if gaussian else (longs(6), flags(6, 2))
    return [2, gaussian, actions, *floats(4, 6), masks, floats(6) + 1, *COEFFICIENTS]


def env_arguments():
    return [floats(4, 3), floats(4, 3), doubles(4), *flags(3, 4), 0]


def recorder_arguments():
    return [
        core.EnvBuffers(*env_arguments()),
        floats(5, 4, 3),
        floats(5, 4),
        *flags(3, 5, 4),
        doubles(4),
        longs(4),
    ]


def sampler_arguments():
    return [floats(4, 2), floats(4, 2), floats(5, 4, 2), floats(5, 4), 0, 1, None, ()]


def pendulum_arguments():
    kind = NATIVE_ENVS["Pendulum-v1"]
    values, records = [p.default for p in kind.parameters], longs(4, kind.record_words)
    return [kind.id, values, 0, records, doubles(4, 1), core.EnvBuffers(*env_arguments()), 1]


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 4, ctypes.POINTER(ctypes.c_double))
def count_calls(call, state, shared, generator, action, observation, outcome):
    """A user's environment, which fails at its third call."""
    calls = ctypes.c_int64.from_address(state)
    calls.value += 1
    outcome[0] = ctypes.c_double.from_address(action).value
    return calls.value == 3


def user_env_arguments(tables=None):
    address = ctypes.cast(count_calls, ctypes.c_void_p).value
    buffers = core.EnvBuffers(*(tables or env_arguments()))
    return [address, longs(1), 0, [(0, 1)], 0, longs(4, 8), doubles(4, 1), longs(4), buffers, 1]


def valid_calls():
    network, batch = small_network(), core.PpoBatch(*batch_arguments(True))
    outputs = [[floats(6, 2), floats(2), floats(6)] for _ in range(2)]
    fused, fisher = (
        core.NetworkPpoLoss(network, floats(6, 3), longs(4), batch),
        core.NetworkFisher(network, ()),
    )
    fisher.linearize(floats(6, 3), longs(4))
    recurrent = core.Network(
        recurrent_graph(), {"actor_memory": 0}, floats(42), *[None] * 3, (6, 0, 0), 5, 1
    )
    forward = core.NetworkForward(network, floats(6, 3), {"policy": floats(6, 2)})
    return {
        "discount_cumsum": (
            core.discount_cumsum,
            [floats(5, 3), 0.9, flags(5, 3), floats(5, 3), 1],
        ),
        "gae": (core.gae, [*floats(3, 5, 3), *flags(2, 5, 3), 0.9, 0.9, *floats(2, 5, 3), 1]),
        "categorical batch": (core.PpoBatch, batch_arguments(False)),
        "gaussian batch": (core.PpoBatch, batch_arguments(True)),
        "loss": (batch.loss, [*outputs[0], *outputs[1], floats(), floats(5), 1]),
        "network": (
            lambda *t: core.Network(small_graph(floats(33)), HEADS, *t, (3, 0, 0), None, 1),
            [floats(33), *floats(3, 3)],
        ),
        "forward": (
            lambda x, y: core.NetworkForward(network, x, {"policy": y}),
            [floats(6, 3), floats(6, 2)],
        ),
        "backward": (
            lambda x, d_y, d_x: network.backward(x, {"policy": d_y}, d_x),
            [floats(6, 3), floats(6, 2), floats(6, 3)],
        ),
        "fused gradient": (
            lambda x, order: core.NetworkPpoLoss(network, x, order, batch).differentiate(0, 4),
            [floats(6, 3), longs(4)],
        ),
        "value loss": (
            lambda *given: core.NetworkValueLoss(network, *given).differentiate(0, 4),
            [floats(6, 3), longs(4), floats(6), floats(6), 0.2, 0.5],
        ),
        "quantile loss": (
            lambda *t: core.NetworkQuantileLoss(network, *t[:2], floats(6, 3), *t[2:]).measure(
                0, 4
            ),
            [floats(6, 3), longs(4), longs(6), *floats(2, 6), 1, 0.5, 1.0],
        ),
        "dense": (
            lambda *t: core.Graph(3, floats(1)).add_dense(core.INPUT, *t, "none"),
            [floats(2, 3), floats(2)],
        ),
        "layer norm": (
            lambda *t: core.Graph(3, floats(1)).add_layer_norm(core.INPUT, *t, 1e-5),
            [*floats(2, 3)],
        ),
        "gsde's noise": (
            lambda *t: core.Sampler(*sampler_arguments()).use_sde(*t[:2], 0, 1, t[2]),
            [floats(4, 3), floats(3, 2), longs(4)],
        ),
        "next hidden state": (
            lambda x, state: core.NetworkForward(recurrent, x, {"actor_memory": state}).run(),
            [floats(6, 6), floats(6, 2)],
        ),
        "forward on rows": (lambda order: forward.run_on(order, 0, 4), [longs(4)]),
        "reference": (fused.add_reference, [*floats(2, 6, 2), doubles(), True]),
        "bounds": (fused.add_bounds, [*floats(2, 2), 1.0]),
        "linearize": (lambda x: fisher.linearize(x, longs(4)), [floats(6, 3)]),
        "fisher product": (fisher.multiply, [floats(33)]),
        "tape": (
            lambda x, y, d_y: core.NetworkSavedForward(network, x, {"policy": y}, {"policy": d_y}),
            [floats(6, 3), *floats(2, 6, 2)],
        ),
        "slopes": (
            lambda x, y, d_y: core.NetworkInputGradients(
                network, x, {"policy": y}, {"policy": d_y}, floats(6, 2)
            ),
            [floats(6, 3), *floats(2, 6, 2)],
        ),
        "weighted_cumsum": (core.weighted_cumsum, [*floats(3, 5, 3), 1]),
        "td targets": (
            lambda *tables: core.TdTargets(*tables[:4], floats(1), tables[4]),
            [*floats(2, 4), floats(2, 4), *floats(2, 4)],
        ),
        "greedy targets": (
            core.GreedyTargets,
            [*floats(2, 4), floats(4, 3), floats(4, 15), floats(4, 5)],
        ),
        "truncated targets": (
            lambda *t: core.TruncatedTargets(*t, floats(1), floats(4, 6)),
            [*floats(2, 4), floats(2, 4, 3), floats(4)],
        ),
        "squash": (core.TanhGaussianActions, [*floats(3, 4, 2), floats(4), 0]),
        "squash's loss": (
            lambda *t: core.TanhGaussianActions(*floats(3, 4, 2), floats(4), 0).bind_loss(
                *t[:2], floats(1), *t[2:]
            ),
            [floats(2, 4), floats(2, 4, 2), *floats(2, 4, 2)],
        ),
        "lerp": (core.PolyakUpdate, [*floats(2, 5)]),
        "explorer": (
            lambda *tables: core.Sampler(*sampler_arguments()[:-2], tables, ()),
            [floats(4, 2), *flags(2, 4), *doubles(2, 2), floats(4, 2)],
        ),
        "replay adder": (
            lambda *t: core.ReplayAdder(t[:4], 2, t[4:7], [t[7:9]], t[9:]),
            [
                *ring(),
                floats(4, 3),
                ints(4),
                longs(),
                floats(8, 3),
                *floats(2, 5, 2, 3),
                floats(5, 2),
                *flags(3, 5, 2),
            ],
        ),
        "replay draw": (
            lambda *t: core.ReplayDraw(t[:4], 2, 1, 0, t[4:12], [(*t[12:], 1)]),
            [
                *ring(),
                *longs(2, 2, 3),
                *floats(2, 2, 3),
                *flags(4, 2, 3),
                floats(8, 3),
                floats(4, 3),
                floats(6, 4),
            ],
        ),
        "adam": (
            lambda *t: core.Adam(t[:5], (0.9, 0.999, 1e-5, True), t[5], 1),
            [*floats(3, 1, 7), longs(1), doubles(1, 20), floats(7)],
        ),
        "moments": (core.update_moments, [doubles(), doubles(3), doubles(3), floats(5, 3), None]),
        "moments of ranks": (
            lambda *t: core.MomentsMerge(t[:3], t[3:6], t[6]),
            [doubles(), *doubles(2, 3), doubles(), *doubles(2, 3), doubles(7)],
        ),
        "sampler": (core.Sampler, sampler_arguments()),
        "env buffers": (core.EnvBuffers, env_arguments()),
        "recorder": (core.Recorder, recorder_arguments()),
        "envs": (core.Envs, pendulum_arguments()),
        "seed": (core.Envs(*pendulum_arguments()).seed, [[0, 3], longs(2, 4)]),
        "record": (core.record, [floats(5, 4, 3), 2, floats(4, 3), "x"]),
        "gather": (core.gather, [floats(5, 3), longs(4), floats(4, 3), 1]),
    }


def spoilt(tensor):
    yield from (tensor.numpy(), "text", tensor.to("meta"), tensor.to_sparse())
    yield from (tensor.to(torch.int16), tensor.to(torch.complex64), tensor[None, None])
    if tensor.ndim:
        yield tensor[..., :-1].contiguous()
    if tensor.ndim and len(tensor) > 1:
        yield tensor[:1].expand(tensor.shape)
    if tensor.numel() > 1:
        yield torch.stack([tensor, tensor], -1)[..., 0]
    if tensor.is_floating_point():
        yield tensor._neg_view()
        yield tensor.half()
        memory = bytearray(tensor.nbytes + 1)
        yield torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("name", valid_calls())
def test_each_spoilt_tensor_is_refused(name):
    function, arguments = valid_calls()[name]
    function(*arguments)
    for index, argument in enumerate(arguments):
        for wrong in spoilt(argument) if isinstance(argument, torch.Tensor) else ():
            with pytest.raises(FastRLError):
                function(*arguments[:index], wrong, *arguments[index + 1 :])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_dense", (4, floats(2, 3), None, "none"), "does not come before"),
        ("add_dense", (-2, floats(2, 3), None, "none"), "does not come before"),
        ("add_dense", (core.INPUT, floats(0, 3), None, "none"), "units"),
        ("add_dense", (core.INPUT, floats(2, 3), None, "swish"), "unknown activation"),
        ("add_elementwise", (1, "swish", 0), "unknown activation"),
        ("add_sde_log_std", (core.INPUT, floats(9, 2), True, True), "log_std"),
        ("add_layer_norm", (1, None, None, 0), "epsilon"),
        ("add_sum", (2**62, []), "units"),
        ("add_sum", (4, [(1, 1, 0, 4, 1)]), "does not fit"),
        ("add_sum", (4, [(1, 0, 3, 2, 1)]), "does not fit"),
        ("add_sum", (4, [(1, -1, 0, 2, 1)]), "does not fit"),
        ("add_recurrent", (1, "rnn", 0, *[None] * 4), "unknown recurrent"),
        ("add_recurrent", (1, "gru", 0, None, floats(3, 1), None, None), "must be trained"),
    ],
)
def test_impossible_layers_are_refused(method, arguments, message):
    with pytest.raises(FastRLError, match=message):
        getattr(small_graph(floats(33)), method)(*arguments)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"policy": 9}, "last layer"),
        ({"policy": 1}, "last layer"),
        ({"policy": 2, "value": 2}, "last layer"),
        ({"q": 2}, "unknown head"),
        ({"actor_memory": 2}, "no hidden state"),
    ],
)
def test_impossible_outputs_are_refused(outputs, message):
    with pytest.raises(FastRLError, match=message):
        small_network(outputs)


def test_a_graph_serves_one_network_and_its_weights_do_not_straddle_the_parameters():
    memory = floats(40)
    graph = small_graph(memory[:33])
    with pytest.raises(FastRLError, match="partly outside"):
        graph.add_bias(memory[30:])
    core.Network(graph, HEADS, floats(33), *UNSCALED)
    with pytest.raises(FastRLError, match="already belongs"):
        graph.add_bias(floats(2))


@pytest.mark.parametrize(("first_state", "flag"), [(-1, 5), (5, 5), (3, 6), (3, None)])
def test_a_hidden_state_outside_the_input_vector_is_refused(first_state, flag):
    with pytest.raises(FastRLError, match="does not hold this hidden state"):
        core.Network(recurrent_graph(first_state), {}, floats(42), *[None] * 3, (6, 0, 0), flag, 1)


@pytest.mark.parametrize(
    ("index", "value"),
    [
        *[(0, core.EnvBuffers(*env_arguments())), (2, floats(4, 3, 3)), (2, floats(4, 2, 4))],
        *[(2, floats(3, 2, 3)), (3, 2), (3, -1), (4, 4), (5, [(2, 6, 2)]), (5, [(0, 7, 2)])],
        *[(6, [(7, floats(4, 2))]), (6, [(6, floats(3, 2))])],
    ],
)
def test_input_vectors_must_fit_their_steps(index, value):
    arguments = policy_inputs_arguments()
    core.PolicyInputs(*arguments).advance()
    arguments[index] = value
    with pytest.raises(FastRLError):
        core.PolicyInputs(*arguments)


@pytest.mark.parametrize("index", [-1, 6, 2**62])
def test_indices_are_checked(index):
    network, batch = small_network(), core.PpoBatch(*batch_arguments(True))
    rows = torch.tensor([0, index])
    for call in (
        lambda: core.gather(floats(6, 3), rows, floats(2, 3), 1),
        lambda: core.update_moments(doubles(), doubles(3), doubles(3), floats(6, 3), rows),
        lambda: core.NetworkPpoLoss(network, floats(6, 3), rows, batch).differentiate(0, 2),
        lambda: core.NetworkPpoLoss(network, floats(6, 3), longs(4), batch).differentiate(0, index),
        lambda: core.NetworkForward(network, floats(6, 3), {"value": floats(6, 1)}).run_on(
            rows, 0, 2
        ),
        lambda: core.NetworkQuantileLoss(
            network, floats(2, 3), longs(1) + 1, floats(2, 1), rows, None, None, 1, 1, 1
        ).differentiate(0, 1),
        lambda: core.NetworkFisher(network, ()).linearize(floats(6, 3), rows),
        lambda: core.record(floats(6, 3), index, floats(3), "x"),
        lambda: core.Sampler(*sampler_arguments()).sample(index, 0),
        lambda: core.Recorder(*recorder_arguments()).record(index),
        lambda: core.Envs(*pendulum_arguments()).seed([index], longs(1, 4)),
        lambda: core.Envs(*pendulum_arguments()).reset([index], pendulum_arguments()[1]),
    ):
        with pytest.raises(FastRLError, match=str(index)):
            call()


def test_a_batch_must_fit_the_network():
    no_value = small_network({"log_std": 0, "policy": 2})
    with pytest.raises(FastRLError, match="no value head"):
        core.NetworkPpoLoss(no_value, floats(6, 3), longs(4), core.PpoBatch(*batch_arguments(True)))
    wide = core.PpoBatch(5, False, longs(6), *floats(4, 6), None, None, *COEFFICIENTS)
    with pytest.raises(FastRLError, match="2 outputs where the batch needs 5"):
        core.NetworkPpoLoss(small_network(), floats(6, 3), longs(4), wide)


def test_penalties_and_fisher_products_refuse_what_they_cannot_use():
    network = small_network(gradients=(gradients := floats(33)))
    fused = core.NetworkPpoLoss(
        network, floats(6, 3), longs(4), core.PpoBatch(*batch_arguments(True))
    )
    with pytest.raises(FastRLError, match="different kinds of action"):
        fused.add_reference(floats(6, 2), None, doubles(), False)
    with pytest.raises(FastRLError, match="no policy head"):
        core.NetworkFisher(small_network({"value": 3}), ())
    with pytest.raises(FastRLError, match="needs a forward pass first"):
        core.NetworkFisher(network, ()).multiply(floats(33))
    with pytest.raises(FastRLError, match="gradients"):
        core.NetworkFisher(network, ()).multiply(gradients)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [(0, "Pong-v5", "no native Pong"), (0, "Acrobot-v1", "takes 2 param"), (2, -1, "negative")],
)
def test_environments_must_exist_and_fit(index, value, message):
    arguments = pendulum_arguments()
    arguments[index] = value
    with pytest.raises(FastRLError, match=message):
        core.Envs(*arguments)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, 0, "null"),
        (1, longs(1, 1), "shared"),
        (2, -1, "classes"),
        (3, [], "no entries"),
        (3, [(0, 1)] * 2, "actions"),
        (4, -1, "negative"),
        (5, longs(4, 6), "shorter than its header"),
        (5, longs(3, 8), "records"),
        (6, floats(4, 1), "actions"),
        (7, longs(3), "failures"),
    ],
)
def test_the_tables_of_a_users_environment_must_fit(index, value, message):
    arguments = user_env_arguments()
    arguments[index] = value
    with pytest.raises(FastRLError, match=message):
        core.Envs(*arguments)


def test_a_users_environment_that_fails_keeps_its_earlier_record():
    tables = env_arguments()
    arguments = user_env_arguments(tables)
    envs, (records, actions, failures), rewards = core.Envs(*arguments), arguments[5:8], tables[2]
    envs.reset(range(4), [])
    records[0, 7], actions[:, 0] = 2, torch.arange(4)
    envs.step("SameStep")
    assert failures.tolist() == [1, 0, 0, 0] and records[:, 7].tolist() == [2] * 4
    np.testing.assert_array_equal(rewards, [np.nan, 1, 2, 3])


@pytest.mark.parametrize(
    ("foreign_part", "message"),
    [(0, "does not read these"), (1, "sampler does not read"), (4, "other environments")],
)
def test_a_collector_takes_only_parts_that_belong_together(foreign_part, message):
    def parts():
        tables, means, log_stds = env_arguments(), floats(4, 1), floats(4, 1)
        buffers, arguments = core.EnvBuffers(*tables), pendulum_arguments()
        graph = core.Graph(3, floats(1))
        heads = {"log_std": graph.add_bias(floats(1))}
        heads["policy"] = graph.add_dense(core.INPUT, floats(1, 3), None, "none")
        network = core.Network(graph, heads, floats(1), *UNSCALED)
        return [
            [core.NetworkForward(network, tables[0], {"policy": means, "log_std": log_stds})],
            core.Sampler(means, log_stds, floats(5, 4, 1), floats(5, 4), 0, 1, None, ()),
            core.Envs(*arguments[:5], buffers, 1),
            None,
            core.Recorder(buffers, *recorder_arguments()[1:]),
        ]

    own = parts()
    assert core.collect(*own, 0) is None
    own[foreign_part] = parts()[foreign_part]
    with pytest.raises(FastRLError, match=message):
        core.collect(*own, 0)


def test_bound_objects_keep_their_memory_alive():
    network = core.Network(small_graph(torch.ones(33)), HEADS, floats(33), *UNSCALED)
    values = floats(6, 1)
    forward = core.NetworkForward(network, floats(6, 3), {"value": values})
    del network
    _reusing_the_heap = [torch.full((33,), torch.nan) for _ in range(100)]
    forward.run()
    np.testing.assert_allclose(values, 4 * np.tanh(1) + 1, rtol=1e-6)


def test_an_unknown_instruction_set_lists_the_known_ones():
    with pytest.raises(FastRLError, match=core.available_isas()[-1]):
        core.select_isa("mmx")
