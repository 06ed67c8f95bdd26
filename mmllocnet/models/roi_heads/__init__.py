"""Heads that pool regions from feature maps, and their parts."""

from .mil_roi_head import MILRoIHead
from .region_encoder import RegionEncoder
from .region_sampler import RegionSampler
from .roi_extractors import BoxMeanPooler, RoIMaxPooler
from .view_roi_head import MLLocNetRoIHead

__all__ = [
    'BoxMeanPooler',
    'MILRoIHead',
    'MLLocNetRoIHead',
    'RegionEncoder',
    'RegionSampler',
    'RoIMaxPooler',
]
