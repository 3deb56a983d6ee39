"""The CUDA kernels that each kind of training launches, so that it can check them beforehand."""

from fastrl._gpu.adam import ADAM
from fastrl._gpu.moments import UPDATE_MOMENTS
from fastrl._gpu.recording import RECORD
from fastrl._gpu.replay import DRAW
from fastrl._gpu.rows import GATHER
from fastrl._gpu.sampling import SAMPLE
from fastrl.ops._gpu_loss import PPO_LOSS
from fastrl.ops._gpu_scan import DISCOUNT_CUMSUM, GAE, WEIGHTED_CUMSUM

_SHARED = (GATHER, PPO_LOSS, UPDATE_MOMENTS, ADAM)
ON_POLICY_KERNELS = (SAMPLE, RECORD, DISCOUNT_CUMSUM, GAE, *_SHARED)
OFF_POLICY_KERNELS = (DRAW, WEIGHTED_CUMSUM, *_SHARED)
KERNELS = tuple(dict.fromkeys(ON_POLICY_KERNELS + OFF_POLICY_KERNELS))
