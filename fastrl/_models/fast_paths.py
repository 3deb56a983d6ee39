"""Which settings rule out the compiled network, the fused collector or the fused update."""

from typing import NamedTuple

from gymnasium import spaces

from fastrl._config.acer import ACERSettings
from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicySettings
from fastrl._config.ppo import PPGSettings, PPOSettings
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._envs.spaces import ActionCodec
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.step_codec import width
from fastrl._models.networks.fused_check import check_fused_network
from fastrl._utils.resources import format_bytes
from fastrl.ops._device import NOT_BUILT, Gpu


class Obstacle(NamedTuple):
    """What keeps a run from a faster path."""

    setting: str
    """The setting as the user would write it, such as `frame_stack=2`."""
    reason: str

    def sentence(self, path: str) -> str:
        return f"{self.setting} rules out {path}, since {self.reason}."


class Workload(NamedTuple):
    """What the choice of a backend depends on, beyond the settings."""

    layout: InputLayout
    actions: ActionCodec
    custom_modules: tuple[str, ...] = ()
    """Which of `encoder`, `actor` and `critic` the user has given."""
    envs_gpu: str | None = None
    """The GPU that the user's environments say they are on."""
    custom_weights: int | None = 0
    """The size of the user's modules, or None unless they are likely to run natively on the CPU."""

    @property
    def inputs(self) -> int:
        return self.layout.pixels + width(self.layout.features)


def _algo(settings: AgentSettings) -> str:
    return next(f"algo={n}" for n, kind in ALGORITHM_SETTINGS.items() if kind is type(settings))


def as_arguments(custom_modules: tuple[str, ...]) -> str:
    return " with ".join(f"{name}=" for name in custom_modules)


def autograd_obstacle(settings: AgentSettings, workload: Workload) -> Obstacle | None:
    """What keeps the networks on torch's layers, on any device. So may a trace of the modules."""
    if workload.layout.codec.task_spec.cnn:
        return Obstacle("cnn=True", "convolutions need autograd")
    if workload.layout.pixels:
        reason = "images are kept as bytes, which only torch's layers read"
        return Obstacle(as_arguments(workload.custom_modules), reason)
    if settings.net_backend == "torch":
        return Obstacle("net_backend=torch", "it asks for torch's layers")
    return None


def gpu_network_obstacle(gpu: Gpu, settings: AgentSettings, workload: Workload) -> Obstacle | None:
    """What keeps the networks from a GPU's fused kernels."""
    if setting := _beyond_a_plain_mlp(settings, workload):
        reason = "a GPU's fused kernels take only the built-in MLP with tanh, relu or elu"
        return Obstacle(setting, reason)
    device = f"device={gpu.device}"
    if gpu.module is None:
        return Obstacle(device, NOT_BUILT)
    if isinstance(settings, OffPolicySettings):
        return Obstacle(_algo(settings), "a GPU's fused kernels serve on-policy algorithms only")
    if not isinstance(space := workload.actions.space, spaces.Discrete | spaces.Box):
        reason = "a GPU's fused kernels take Discrete and Box actions only"
        return Obstacle(f"The action space {type(space).__name__}", reason)
    if workload.layout.codec.task_spec.rewards > 1:
        return Obstacle("The vector reward", "a GPU's fused kernels have a single value output")
    for setting, widths in _towers(settings, workload):
        if excess := _why_too_large(gpu, widths):
            return Obstacle(setting, excess)
    fallback = "torch's layers"
    if not gpu.passes_check(
        "the fused network", check_fused_network, fallback, strict=settings.strict
    ):
        return Obstacle(device, "the fused kernels failed their check there")
    return None


def _beyond_a_plain_mlp(settings: AgentSettings, workload: Workload) -> str | None:
    if workload.custom_modules:
        return as_arguments(workload.custom_modules)
    if settings.network_spec.rnn:
        return f"rnn={settings.network_spec.rnn}"
    if settings.network_spec.sde:
        return "use_sde=True"
    if settings.layer_norm:
        return "layer_norm=True"
    if settings.residual_blocks:
        return f"residual_blocks={settings.residual_blocks}"
    if settings.activation not in ("tanh", "relu", "elu"):
        return f"activation={settings.activation}"
    return None


def _towers(settings: AgentSettings, workload: Workload) -> list[tuple[str, tuple[int, ...]]]:
    """The chains of layers that must each fit in shared memory: their setting, and their widths."""
    layout, actions, needs = workload.layout, workload.actions, settings.network_spec
    actor_arch = critic_arch = settings.net_arch
    actor_setting = critic_setting = f"net_arch={list(actor_arch)}"
    if settings.critic_net_arch is not None:
        critic_arch = settings.critic_net_arch
        critic_setting = f"critic_net_arch={list(critic_arch)}"
    reads_the_same = settings.shared_trunk or not (actor_arch or critic_arch)
    shares_tower = reads_the_same and not needs.separate_critic
    has_value_head = shares_tower or needs.auxiliary_head
    outputs = actions.size + actions.dims + int(has_value_head)
    towers = [(actor_setting, (workload.inputs, *actor_arch, outputs))]
    if not (shares_tower or needs.linear_baseline):
        critic_inputs = layout.other_actions.stop - layout.features.start
        towers.append((critic_setting, (critic_inputs, *critic_arch, 1)))
    return towers


def _why_too_large(gpu: Gpu, widths: tuple[int, ...]) -> str | None:
    if len(widths) - 1 > (most := gpu.module.MOST_FUSED_LAYERS):
        return f"a GPU's fused kernels take at most {most - 1} hidden layers"
    needed = gpu.module.tower_shared_bytes(widths)
    if needed <= (available := gpu.module.shared_memory_limit(gpu.device.index or 0)):
        return None
    return (
        f"the layers {'-'.join(map(str, widths))} need {format_bytes(needed)} of shared memory,"
        f" and {gpu.device} has {format_bytes(available)}"
    )


def update_obstacle(settings: AgentSettings, *, on_gpu: bool) -> Obstacle | None:
    """What keeps the update of a compiled network in Python."""
    if isinstance(settings, PPOSettings) and settings.loss is not None:
        return Obstacle("loss=", "your own loss needs autograd")
    if isinstance(settings, ACERSettings):
        return Obstacle(_algo(settings), "its loss is made of torch ops")
    if not on_gpu:
        return None
    if isinstance(settings, PPGSettings) or not isinstance(settings, PPOSettings):
        return Obstacle(_algo(settings), "a GPU's fused update is that of PPO and A2C")
    if settings.variant != "clip":
        reason = "a GPU's fused update has the clipped objective only"
        return Obstacle(f"variant={settings.variant}", reason)
    return None
