"""PPO for a population of agents that share launches, written directly on the fused kernels."""

import math

import torch

from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._envs.native.registry import NATIVE_ENVS, NativeTask
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import ActionCodec
from fastrl._models.distributions import Distribution
from fastrl._models.networks.fused import WORKSPACE_DTYPES, layer_tree
from fastrl._models.networks.fused_check import example_network
from fastrl.ops._adam import MOST_STATS, AdamTensors, Control
from fastrl.ops._advantages import ReturnCoefficients
from fastrl.ops._rollout import RECORDED, recording_fields

STAT_COUNT = 6


class Population:
    """`members` are consecutive numbers. A member's number decides its weights, its seeds and its
    coefficients, and member 1 has a KL limit.
    """

    def __init__(self, gpu, env_id, members, envs, steps):
        self._gpu, self._module, self._members = gpu, gpu.module, members
        task = NativeTask.build(env_id, NATIVE_ENVS[env_id], {}, 5)
        codec = ActionCodec(task.spaces()[1])
        self._envs = NativeOnGpu(NativeEnvs(task, len(members) * envs, 1), codec, gpu)
        self._envs.reset(members[0] * envs)
        inputs, distribution = self._envs.latest.observations.shape[1], Distribution.of(codec)

        example = example_network(gpu, inputs, distribution)
        parameters = torch.stack([example.parameters * (1 + member / 4) for member in members])
        self._scaling = [self._each(lambda _, x=x: [x] * inputs, torch.float32) for x in (0, 1, 9)]
        self._network = self._module.FusedMlp(
            inputs, *layer_tree(example.module), parameters, None, *self._scaling, (inputs, 0, 0)
        )
        moments = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._adam = AdamTensors(parameters, *moments, self._zeros(dtype=torch.int64), None)
        self._keys = self._each(lambda member: 77 + member, torch.int64)
        self._of_inputs, self._of_returns = self._moments(inputs), self._moments(1)

        fields = {"observations": ((inputs,), torch.float32), **distribution.fields}
        fields |= recording_fields(inputs)
        fields |= dict.fromkeys(("advantages", "returns"), ((), torch.float32))
        self._tables = {n: self._zeros(steps, envs, *s, dtype=t) for n, (s, t) in fields.items()}
        self._totals = [self._zeros(envs, dtype=t).flatten() for t in (torch.float64, torch.int64)]
        self._steps_taken = 0

    def _zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(len(self._members), *shape, dtype=dtype, device=self._gpu.device)

    def _each(self, value_of, dtype=torch.float64):
        values = [value_of(member) for member in self._members]
        return torch.tensor(values, dtype=dtype, device=self._gpu.device)

    def _moments(self, width):
        return [self._zeros(*shape, dtype=torch.float64) for shape in ((), (width,), (width,))]

    def _flat(self, name):
        return self._tables[name].flatten(1, 2)

    def _observe(self, moments, table):
        scratch = self._zeros(self._module.moments_scratch_size(*table.shape[1:])).double()
        self._module.update_moments(*moments, table, None, scratch, self._gpu.stream())

    def _values(self, observations):
        values = self._zeros(*observations.shape[1:-1])
        outputs = {"value": values.view(len(values), -1, 1)}
        self._network.forward(observations.flatten(1, -2), outputs, self._gpu.stream())
        return values

    def collect(self):
        tables, stream = self._tables, self._gpu.stream()
        sampled = [tables[name] for name in ("observations", "actions", "log_probs")]
        recorded = [*(tables[name] for name in RECORDED), *self._totals]
        noise = (self._keys, 0, self._steps_taken)
        self._envs.compiled.collect(self._network, *noise, *sampled, recorded, stream)
        self._steps_taken += tables["rewards"].shape[1]

        last = self._envs.latest.observations.view_as(tables["observations"][:, 0])
        values = map(self._values, (tables["observations"], last, tables["final_observations"]))
        coefficients = self._each(lambda m: ReturnCoefficients(0.9 + m / 50, 0.9, 0.9, 0, 1, 99))
        rewards = [*(tables[n] for n in ("rewards", "terminated", "truncated")), coefficients]
        targets = tables["advantages"], tables["returns"]
        errors = self._zeros(*tables["returns"].shape[1:], 2)
        self._module.estimate_advantages(rewards, None, None, [*values], *targets, errors, stream)
        self._observe(self._of_returns, self._flat("returns")[..., None])
        statistics = [tensor[:, 0] for tensor in self._of_returns[1:]]
        self._module.standardize_returns(self._flat("returns"), statistics, stream)

    def update(self, epochs, batch_size, first_shuffle):
        def control(member):
            kl_limit = 1e-6 if member == 1 else math.inf
            return [*Control(1e-3 * (member + 1), 0.5, 0, kl_limit, 0.01), *[0] * MOST_STATS]

        self._adam = self._adam._replace(controls=self._each(control))
        names = ("observations", "actions", "log_probs", "advantages", "returns")
        coefficients = self._each(lambda member: (0.2, 0, 0.5, 0.01 * member, 0))
        tables, stream = (
            [*map(self._flat, names), None, None, None, coefficients],
            self._gpu.stream(),
        )
        rows = torch.arange(tables[0].shape[1], device=self._gpu.device)
        sizes = (len(rows), len(rows), batch_size)
        shapes = self._module.workspace_shapes(self._network, sizes, STAT_COUNT)
        workspace = [
            self._zeros(*shape[1:], dtype=dtype)
            for shape, dtype in zip(shapes, WORKSPACE_DTYPES, strict=True)
        ]
        batch = (self._network, tables, True, rows, sizes, self._keys)
        optimizer = (self._adam, (0.9, 0.999, 1e-5, True))
        self._module.run_update(
            *batch, *optimizer, workspace, epochs, first_shuffle, [None] * 3, stream
        )
        self.order = workspace[0]

        self._observe(self._of_inputs, self._flat("observations"))
        _, mean, variance = self._of_inputs
        every_input = torch.ones_like(mean, dtype=torch.bool)
        self._module.refresh_scaling(mean, variance, every_input, *self._scaling[:2], stream)

    def results(self):
        return self._tables | self._adam._asdict() | {"scale": self._scaling[1]}
