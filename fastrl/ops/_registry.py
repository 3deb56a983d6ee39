"""The CUDA kernels that each kind of training launches, so that it can check them beforehand."""

from fastrl.ops._adam import ADAM
from fastrl.ops._advantages import ADVANTAGE_KERNELS
from fastrl.ops._moments import REFRESH_SCALING, UPDATE_MOMENTS
from fastrl.ops._ppo_loss import PPO_LOSS
from fastrl.ops._replay import ADD, DRAW
from fastrl.ops._rollout import GATHER, RECORD, SUMMARIZE
from fastrl.ops._sample import EPSILON_GREEDY, EXPLORE, SAMPLE
from fastrl.ops._scan import DISCOUNT_CUMSUM, GAE, WEIGHTED_CUMSUM

_COLLECTING = (SAMPLE, RECORD, SUMMARIZE)
_LEARNING = (GATHER, PPO_LOSS, DISCOUNT_CUMSUM, UPDATE_MOMENTS, REFRESH_SCALING, ADAM)
ON_POLICY_KERNELS = (*_COLLECTING, *_LEARNING, GAE, *ADVANTAGE_KERNELS)
OFF_POLICY_KERNELS = (*_COLLECTING, *_LEARNING, EXPLORE, EPSILON_GREEDY, ADD, DRAW, WEIGHTED_CUMSUM)
KERNELS = tuple(dict.fromkeys(ON_POLICY_KERNELS + OFF_POLICY_KERNELS))
