"""The CUDA kernels that each kind of training launches, so that it can check them beforehand."""

from fastrl.ops._adam import ADAM
from fastrl.ops._moments import UPDATE_MOMENTS
from fastrl.ops._ppo_loss import PPO_LOSS
from fastrl.ops._replay import DRAW
from fastrl.ops._rollout import GATHER, RECORD
from fastrl.ops._sample import SAMPLE
from fastrl.ops._scan import DISCOUNT_CUMSUM, GAE, WEIGHTED_CUMSUM

_SHARED = (GATHER, PPO_LOSS, UPDATE_MOMENTS, ADAM)
ON_POLICY_KERNELS = (SAMPLE, RECORD, DISCOUNT_CUMSUM, GAE, *_SHARED)
OFF_POLICY_KERNELS = (DRAW, WEIGHTED_CUMSUM, *_SHARED)
KERNELS = tuple(dict.fromkeys(ON_POLICY_KERNELS + OFF_POLICY_KERNELS))
