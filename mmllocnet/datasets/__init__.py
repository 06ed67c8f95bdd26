"""Tagged images: reading them, checking them and turning them into samples."""

from .datasets import CocoTagDataset, FolderTagDataset, TagDataset, VOCTagDataset, get_data_infos
from .pipeline import build_pipeline
from .sampler import RepeatingSampler, SimilarShapeBatchSampler
from .transforms import GenerateProposals, LoadUprightImage, PackTagInputs, ResizeToPatches

__all__ = [
    'CocoTagDataset',
    'FolderTagDataset',
    'GenerateProposals',
    'LoadUprightImage',
    'PackTagInputs',
    'RepeatingSampler',
    'ResizeToPatches',
    'SimilarShapeBatchSampler',
    'TagDataset',
    'VOCTagDataset',
    'build_pipeline',
    'get_data_infos',
]
