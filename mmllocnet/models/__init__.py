"""The detector and its parts."""

from .backbones import TimmBackbone, VGGBackbone
from .data_preprocessor import MLLocNetDataPreprocessor
from .dense_heads import MLLocNetDenseHead
from .detector import MLLocNet
from .feature_extractor import FeatureExtractor
from .instance_head import InstanceHead
from .mil_heads import RefinementHead, WSDDNHead
from .neck import ViewAdaptationNeck
from .region_dropout import RegionDropout
from .roi_heads import (
    BoxMeanPooler,
    MILRoIHead,
    MLLocNetRoIHead,
    RegionEncoder,
    RegionSampler,
    RoIMaxPooler,
)
from .text_prompts import CLIPPromptScorer
from .tta import RegionTTAModel

__all__ = [
    'BoxMeanPooler',
    'CLIPPromptScorer',
    'FeatureExtractor',
    'InstanceHead',
    'MILRoIHead',
    'MLLocNet',
    'MLLocNetDataPreprocessor',
    'MLLocNetDenseHead',
    'MLLocNetRoIHead',
    'RefinementHead',
    'RegionDropout',
    'RegionEncoder',
    'RegionSampler',
    'RegionTTAModel',
    'RoIMaxPooler',
    'TimmBackbone',
    'VGGBackbone',
    'ViewAdaptationNeck',
    'WSDDNHead',
]
