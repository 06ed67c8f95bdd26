"""Geometry, batching and pooling kernels: tensors in, tensors out."""

from .batching import RaggedLayout, convert_to_rois, flip_maps, pad_maps, upload
from .box_mean import box_mean
from .boxes import (
    apply_deltas,
    area,
    clip_boxes,
    compute_deltas,
    compute_giou,
    iou,
    make_image_box,
    make_resize_homography,
    project_boxes,
    rescale_boxes,
)
from .features import BatchFeatures, ImageFeatures, ViewFeatures, compute_statistics, sample_tokens
from .postprocessing import DetectionPostprocessor, score_by_overlap
from .roi_pool import max_pool_rois
from .structures import ImageMaps, Instances, ScoredRegions
from .tiling import compute_grid_shape, map_tiles

__all__ = [
    'BatchFeatures',
    'DetectionPostprocessor',
    'ImageFeatures',
    'ImageMaps',
    'Instances',
    'RaggedLayout',
    'ScoredRegions',
    'ViewFeatures',
    'apply_deltas',
    'area',
    'box_mean',
    'clip_boxes',
    'compute_deltas',
    'compute_giou',
    'compute_grid_shape',
    'compute_statistics',
    'convert_to_rois',
    'flip_maps',
    'iou',
    'make_image_box',
    'make_resize_homography',
    'map_tiles',
    'max_pool_rois',
    'pad_maps',
    'project_boxes',
    'rescale_boxes',
    'sample_tokens',
    'score_by_overlap',
    'upload',
]
