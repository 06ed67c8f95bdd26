"""The training loop, the pseudo labeler and the hooks."""

from .acceleration_hook import MLLocNetAccelerationHook
from .cache_hook import CacheHook
from .checkpoints import AtomicBackend, SafeCheckpointLoadHook
from .contract import CoTrainModel
from .loop import MultiViewCoTrainLoop
from .lr_hook import StageLRHook
from .optimizer import FusedAdamW, MLLocNetMuon
from .output_hook import OutputHook
from .pseudo_labeler import PseudoLabeler

__all__ = [
    'AtomicBackend',
    'CacheHook',
    'CoTrainModel',
    'FusedAdamW',
    'MLLocNetAccelerationHook',
    'MLLocNetMuon',
    'MultiViewCoTrainLoop',
    'OutputHook',
    'PseudoLabeler',
    'SafeCheckpointLoadHook',
    'StageLRHook',
]
