# Tensors are contiguous and on the CPU; csrc/bindings checks them. Objects keep theirs alive.
from collections.abc import Mapping, Sequence
from mmap import mmap
from typing import Any, overload

from numpy.typing import NDArray
from torch import Tensor

compiler: str
INPUT: int
NOTHING: int
CONSTANT: int

def available_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def has_bfloat16() -> bool: ...
def isa() -> str: ...
def discount_cumsum(
    x: Tensor, gamma: float, dones: Tensor | None, out: Tensor, threads: int, /
) -> None: ...
def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
    advantages: Tensor,
    returns: Tensor,
    threads: int,
    /,
) -> None: ...
def weighted_cumsum(x: Tensor, factors: Tensor, out: Tensor, threads: int, /) -> None: ...
def draw_normals(out: Tensor, key: int, step: int, /) -> None: ...
def update_moments(
    count: Tensor, mean: Tensor, variance: Tensor, values: Tensor, rows: Tensor | None, /
) -> None: ...
def record(field: Tensor, step: int, value: Tensor, name: str, /) -> None: ...
def gather(table: Tensor, rows: Tensor, out: Tensor, threads: int, /) -> None: ...
def shuffle(rows: Tensor, key: int, step: int, /) -> None: ...

class PpoBatch:
    def __init__(
        self,
        action_size: int,
        gaussian: bool,
        actions: Tensor | None,
        old_log_probs: Tensor | None,
        advantages: Tensor | None,
        returns: Tensor | None,
        old_values: Tensor | None,
        action_masks: Tensor | None,
        weights: Tensor | None,
        clip_range: float,
        clip_range_vf: float | None,
        vf_coef: float,
        ent_coef: float,
        normalize_advantage: bool,
        segments: Sequence[int],
        value_size: int,
        /,
    ) -> None: ...
    def loss(
        self,
        policy: Tensor | None,
        log_std: Tensor | None,
        values: Tensor | None,
        d_policy: Tensor | None,
        d_log_std: Tensor | None,
        d_values: Tensor | None,
        loss: Tensor,
        stats: Tensor,
        threads: int,
        /,
    ) -> None: ...

class Graph:
    def __init__(self, inputs: int, parameters: Tensor, /) -> None: ...
    def add_dense(
        self, source: int, weight: Tensor | None, bias: Tensor | None, activation: str, /
    ) -> int: ...
    def add_bias(self, bias: Tensor | None, /) -> int: ...
    def add_elementwise(self, source: int, function: str, coefficient: float, /) -> int: ...
    def add_layer_norm(
        self, source: int, weight: Tensor | None, bias: Tensor | None, epsilon: float, /
    ) -> int: ...
    def add_sde_log_std(
        self, source: int, log_std: Tensor | None, /, *use_expln_and_learns_features: bool
    ) -> int: ...
    def add_sum(self, size: int, terms: Sequence[tuple[int, int, int, int, float]], /) -> int: ...
    def add_recurrent(
        self, source: int, kind: str, first_state: int, /, *weights_and_biases: Tensor | None
    ) -> int: ...

class Network:
    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, int],
        gradients: Tensor,
        shift: Tensor | None,
        scale: Tensor | None,
        limit: Tensor | None,
        row: tuple[int, int, int],
        continues_sequence: int | None,
        threads: int,
        /,
    ) -> None: ...
    def use_bfloat16(self) -> None: ...
    def activation_bytes_per_row(self) -> int: ...
    def backward(
        self,
        inputs: Tensor,
        output_gradients: Mapping[str, Tensor],
        input_gradients: Tensor | None,
        /,
    ) -> None: ...

class NetworkForward:
    def __init__(
        self, network: Network, inputs: Tensor, outputs: Mapping[str, Tensor], /
    ) -> None: ...
    def run(self) -> None: ...
    def run_on(self, order: Tensor, start: int, stop: int, /) -> None: ...

class NetworkLoss:
    def differentiate(self, start: int, stop: int, /) -> list[float]: ...
    def measure(self, start: int, stop: int, /) -> list[float]: ...

class NetworkValueLoss(NetworkLoss):
    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        order: Tensor,
        returns: Tensor,
        old_values: Tensor | None,
        clip_range: float | None,
        coefficient: float,
        /,
    ) -> None: ...

class NetworkQuantileLoss(NetworkLoss):
    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        order: Tensor,
        returns: Tensor,
        actions: Tensor | None,
        weights: Tensor | None,
        errors: Tensor | None,
        quantiles: int,
        coefficient: float,
        huber_limit: float,
        /,
    ) -> None: ...

class NetworkPpoLoss(NetworkLoss):
    def __init__(
        self, network: Network, inputs: Tensor, order: Tensor, batch: PpoBatch, /
    ) -> None: ...
    def add_reference(
        self, policy: Tensor, log_std: Tensor | None, kl_coef: Tensor, is_proximal: bool, /
    ) -> None: ...
    def add_bounds(self, centre: Tensor, scale: Tensor, coefficient: float, /) -> None: ...

class NetworkFisher:
    def __init__(self, network: Network, segments: Sequence[int], /) -> None: ...
    def linearize(self, inputs: Tensor, rows: Tensor, /) -> None: ...
    def multiply(self, vector: Tensor, /) -> None: ...

class NetworkSavedForward:
    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        outputs: Mapping[str, Tensor],
        output_gradients: Mapping[str, Tensor],
        /,
    ) -> None: ...
    def forward(self) -> None: ...
    def backward(self) -> None: ...

class NetworkInputGradients:
    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        outputs: Mapping[str, Tensor],
        output_gradients: Mapping[str, Tensor],
        input_gradients: Tensor,
        /,
    ) -> None: ...
    def run(self) -> None: ...

class TdTargets:
    def __init__(
        self,
        rewards: Tensor,
        discounts: Tensor,
        next_values: Tensor,
        log_probs: Tensor | None,
        log_alpha: Tensor | None,
        returns: Tensor,
        /,
    ) -> None: ...
    def run(self) -> None: ...

class GreedyTargets:
    def __init__(
        self,
        rewards: Tensor,
        discounts: Tensor,
        next_q: Tensor,
        next_quantiles: Tensor,
        returns: Tensor,
        /,
    ) -> None: ...
    def run(self) -> None: ...

class TruncatedTargets:
    def __init__(
        self,
        rewards: Tensor,
        discounts: Tensor,
        next_quantiles: Tensor,
        log_probs: Tensor,
        log_alpha: Tensor,
        returns: Tensor,
        /,
    ) -> None: ...
    def run(self) -> None: ...

class TanhGaussianActions:
    def __init__(
        self, mean: Tensor, log_std: Tensor | None, table: Tensor, log_probs: Tensor, key: int, /
    ) -> None: ...
    def bind_loss(
        self,
        values: Tensor,
        d_actions: Tensor,
        log_alpha: Tensor | None,
        d_mean: Tensor,
        d_log_std: Tensor | None,
        /,
    ) -> None: ...
    def draw(self, step: int, noise_std: float, noise_clip: float, /) -> bool: ...
    def differentiate(self) -> list[float]: ...

class PolyakUpdate:
    def __init__(self, average: Tensor, original: Tensor, /) -> None: ...
    def run(self, share: float, /) -> None: ...

class ReplayAdder:
    def __init__(
        self,
        ring: Sequence[Tensor],
        capacity: int,
        pool: Sequence[Tensor],
        fields: Sequence[tuple[Tensor, Tensor]],
        outcome: Sequence[Tensor],
        /,
    ) -> None: ...
    def run(self, first: int, /) -> int: ...

class PriorityTree:
    def __init__(
        self,
        ring: Sequence[Tensor],
        capacity: int,
        nodes: Tensor,
        phases: Tensor,
        seen: Tensor,
        largest: Tensor,
        /,
    ) -> None: ...
    @staticmethod
    def size(leaves: int, /) -> int: ...
    def rebuild(self) -> None: ...
    def add_new(self) -> None: ...

class PriorityDraw:
    def __init__(
        self, tree: PriorityTree, key: int, leaves: Tensor, choices: Tensor, weights: Tensor, /
    ) -> None: ...
    def run(self, step: int, beta: float, /) -> None: ...

class PriorityUpdate:
    def __init__(
        self, tree: PriorityTree, leaves: Tensor, errors: Tensor, alpha: float, epsilon: float, /
    ) -> None: ...
    def run(self) -> None: ...

class GoalDraw:
    def __init__(
        self,
        ring: Sequence[Tensor],
        capacity: int,
        strategy: int,
        n_sampled_goal: int,
        key: int,
        rows: Tensor,
        samples: Tensor,
        goal_rows: Tensor,
        /,
    ) -> None: ...
    def run(self, step: int, /) -> int: ...

class ReplayDraw:
    def __init__(
        self,
        ring: Sequence[Tensor],
        capacity: int,
        n_steps: int,
        key: int,
        out: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor | None, Tensor, int]],
        choices: Tensor | None = None,
        /,
    ) -> None: ...
    def run(self, step: int, coefficients: Sequence[float], /) -> None: ...

class Adam:
    def __init__(
        self,
        tensors: Sequence[Tensor],
        numbers: tuple[float, float, float, bool],
        gradients: Tensor,
        threads: int,
        /,
    ) -> None: ...
    def step(self, stats: Sequence[float], ends_epoch: bool, /) -> bool: ...

class GradientMean:
    def __init__(self, gradients: Tensor, message: Tensor, /) -> None: ...
    def pack(self, rows: int, stats: Sequence[float], /) -> None: ...
    def unpack(self) -> list[float]: ...

class SharedSum:
    def __init__(self, block: mmap, rank: int, ranks: int, /) -> None: ...
    def post(self, array: NDArray[Any], /) -> bool: ...
    def poll(self) -> bool: ...

class MomentsMerge:
    def __init__(
        self, running: Sequence[Tensor], added: Sequence[Tensor], message: Tensor, /
    ) -> None: ...
    def pack(self) -> None: ...
    def recentre(self) -> bool: ...
    def unpack(self) -> None: ...

class MinibatchStandardizer:
    def __init__(
        self, values: Tensor, order: Tensor, bounds: Sequence[int], sums: Tensor, out: Tensor, /
    ) -> None: ...
    def add_up(self) -> None: ...
    def standardize(self) -> None: ...

class Sampler:
    def __init__(
        self,
        policy: Tensor,
        log_std: Tensor | None,
        actions: Tensor,
        log_probs: Tensor,
        key: int,
        threads: int,
        exploring: Sequence[Tensor] | None,
        segments: Sequence[int],
        /,
    ) -> None: ...
    def explore_with(self, random_steps: int, decay: float, std: float, /) -> None: ...
    def act_epsilon_greedily(self, random_steps: int, epsilon: float, /) -> None: ...
    def use_sde(
        self,
        features: Tensor,
        std: Tensor,
        key: int,
        sample_freq: int,
        episode_steps: Tensor | None,
        /,
    ) -> None: ...
    def start_streams_at(self, first: int, /) -> None: ...
    def sample(self, step: int, noise_step: int, /) -> bool: ...

class EnvBuffers:
    def __init__(
        self,
        observations: Tensor,
        final_observations: Tensor,
        rewards: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
        packed: int,
        /,
    ) -> None: ...
    def not_finite(self) -> tuple[int, str, float] | None: ...

class PolicyInputs:
    def __init__(
        self,
        steps: EnvBuffers,
        input_vectors: EnvBuffers,
        stacks: Tensor,
        differences: int,
        frame_pixels: int,
        copies: Sequence[tuple[int, int, int]],
        hidden_states: Sequence[tuple[int, Tensor]],
        /,
    ) -> None: ...
    def start(self) -> None: ...
    def resume(self) -> None: ...
    def advance(self) -> None: ...

class Recorder:
    def __init__(
        self,
        envs: EnvBuffers,
        observations: Tensor,
        rewards: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        valid: Tensor,
        running_returns: Tensor,
        running_lengths: Tensor,
        /,
    ) -> None: ...
    def keep_next_observations(self, table: Tensor, /) -> None: ...
    def count_episodes(self) -> int: ...
    def places(self) -> list[tuple[int, bool]]: ...
    def begin(self) -> None: ...
    def record(self, step: int, /) -> None: ...
    def take_episodes(self) -> tuple[list[tuple[float, int]], list[int], bytearray]: ...

class Envs:
    @overload
    def __init__(
        self,
        function: int,
        shared: Tensor,
        classes: int,
        action_bounds: Sequence[tuple[float, float]],
        max_episode_steps: int,
        records: Tensor,
        actions: Tensor,
        failures: Tensor,
        buffers: EnvBuffers,
        threads: int,
        /,
    ) -> None: ...
    @overload
    def __init__(
        self,
        id: str,
        parameters: Sequence[float],
        max_episode_steps: int,
        records: Tensor,
        actions: Tensor,
        buffers: EnvBuffers,
        threads: int,
        /,
    ) -> None: ...
    def seed(self, rows: Sequence[int], words: Tensor, /) -> None: ...
    def reset(self, rows: Sequence[int], parameters: Sequence[float], /) -> None: ...
    def step(self, autoreset: str, /) -> None: ...

_Parameter = tuple[str, float, str, float, float]
_Bounds = list[tuple[float, float]]

def env_kinds() -> list[tuple[str, int, int, int, tuple[_Parameter, ...]]]: ...
def env_bounds(id: str, parameters: Sequence[float], /) -> tuple[_Bounds, _Bounds]: ...
def collect(
    forwards: Sequence[NetworkForward],
    sampler: Sampler,
    envs: Envs,
    inputs: PolicyInputs | None,
    recorder: Recorder,
    noise_step: int,
    /,
) -> tuple[int, tuple[int, str, float] | None] | None: ...
