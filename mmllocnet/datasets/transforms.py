"""Pipeline steps. Boxes stay in original pixels; steps record a homography instead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TASK_UTILS, TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from ..ops import (
    clip_boxes,
    compute_grid_shape,
    make_image_box,
    make_resize_homography,
    rescale_boxes,
)
from ..utils.cache import DiskCache, Tensors, compute_hash
from ..utils.images import (
    WORKING_PIXELS,
    convert_array,
    read_image,
    resize_pixels,
    validate_bit_depth,
)

Results = dict[str, Any]


class TagTransform(BaseTransform):
    """A step that either leaves the geometry alone or records its homography."""

    records_homography = True


def _set_image(results: Results, pixels: np.ndarray, source_shape: Sequence[int]) -> Results:
    """Replace the image by one that was resized from ``source_shape`` = (height, width)."""
    homography = make_resize_homography(source_shape, pixels.shape[:2])
    homography = (homography @ results.get('homography_matrix', np.eye(3))).astype(np.float32)
    results.update(img=pixels, img_shape=pixels.shape[:2], homography_matrix=homography)
    results['scale_factor'] = tuple(np.abs(homography.diagonal()[:2]).tolist())
    return results


@TRANSFORMS.register_module()
class LoadUprightImage(TagTransform):
    """Load ``img_path``, or take the array in ``img``, as :func:`read_image` describes."""

    enough_pixels = WORKING_PIXELS

    def __init__(self, bit_depth: int | None = None) -> None:
        self.bit_depth = validate_bit_depth(bit_depth)

    def transform(self, results: Results) -> Results:
        if 'img' in results:
            image = convert_array(results['img'], self.enough_pixels, self.bit_depth)
        else:
            image = read_image(results['img_path'], self.enough_pixels, self.bit_depth)
        results['ori_shape'] = image.shape
        return _set_image(results, image.pixels, image.shape)


@TRANSFORMS.register_module()
class ResizeToPatches(TagTransform):
    """Resize to a whole number of patches, about ``num_patches`` whatever the image's shape."""

    def __init__(self, num_patches: int, patch_size: int = 14) -> None:
        self.num_patches, self.patch_size = num_patches, patch_size
        self.num_pixels = num_patches * patch_size**2

    def transform(self, results: Results) -> Results:
        height, width = results['img'].shape[:2]
        rows, columns = compute_grid_shape((height, width), self.num_patches)
        pixels = resize_pixels(results['img'], columns * self.patch_size, rows * self.patch_size)
        return _set_image(results, pixels, (height, width))


@TRANSFORMS.register_module()
class GenerateProposals(TagTransform):
    """Add ``proposals``, unless the dataset has brought some. It goes right after loading.

    A generator that has ``generate_scored`` also adds ``proposal_scores``.

    Args:
        generator: Config of :class:`EdgeBoxes` or :class:`SelectiveSearch`.
        long_side: The generator sees the image at this size.
    """

    def __init__(self, generator: dict[str, Any], long_side: int = 500) -> None:
        self.generator, self.long_side = TASK_UTILS.build(generator), long_side
        self.cache = DiskCache('proposals', self.generator, long_side)

    def transform(self, results: Results) -> Results:
        if 'proposals' in results:
            return results
        pixels = results['img']
        scale = self.long_side / max(pixels.shape[:2])
        height, width = (max(round(side * scale), 32) for side in pixels.shape[:2])
        entry = self.cache.fetch(
            compute_hash(pixels), lambda: self._generate_entry(resize_pixels(pixels, width, height))
        )
        results['proposals'] = rescale_boxes(entry['fractions'], (1, 1), results['ori_shape'])
        if 'scores' in entry:
            results['proposal_scores'] = entry['scores']
        return results

    def _generate_entry(self, pixels: np.ndarray) -> Tensors:
        """``(R, 4)`` boxes as ``fractions`` of the image's sides, and any ``(R,)`` ``scores``.

        The last box is the whole image, with score 0, so that a blank image has a proposal.
        """
        entry, shape = {}, pixels.shape[:2]
        if hasattr(self.generator, 'generate_scored'):
            boxes, scores = self.generator.generate_scored(pixels)
            entry['scores'] = torch.cat([torch.from_numpy(scores), torch.zeros(1)])
        else:
            boxes = self.generator(pixels)
        fractions = rescale_boxes(clip_boxes(torch.from_numpy(boxes), shape), shape, (1, 1))
        return dict(entry, fractions=torch.cat([fractions, make_image_box((1, 1))]))


@TRANSFORMS.register_module()
class PackTagInputs(TagTransform):
    """Pack a ``(3, H, W)`` uint8 image and its data sample.

    The sample has ``tags`` (``(C,)`` 0/1) and ``proposals`` where they are known, and in
    testing ``gt_instances`` and ``ignored_instances``. All boxes are in original pixels. With
    ``features`` from the cache, the image is empty.
    """

    META_KEYS = (
        'img_id',
        'img_path',
        'ori_shape',
        'img_shape',
        'scale_factor',
        'homography_matrix',
    )

    def transform(self, results: Results) -> Results:
        meta = {key: results[key] for key in self.META_KEYS if key in results}
        sample = DetDataSample(metainfo={'homography_matrix': np.eye(3, dtype=np.float32), **meta})
        if 'tags' in results:
            sample.tags = torch.zeros(results['num_classes'])
            sample.tags[results['tags']] = 1
        if 'proposals' in results:
            sample.proposals = InstanceData(bboxes=torch.as_tensor(results['proposals']))
        if 'proposal_scores' in results:
            sample.proposals.scores = torch.as_tensor(results['proposal_scores'])
        if 'features' in results:
            sample.features = results['features']
        if 'instances' in results:
            sample.gt_instances = _pack_ground_truth(results['instances'], ignored=False)
            sample.ignored_instances = _pack_ground_truth(results['instances'], ignored=True)
        image = torch.from_numpy(np.ascontiguousarray(results['img'])).permute(2, 0, 1)
        return dict(inputs=image, data_samples=sample)


def _pack_ground_truth(instances: Sequence[dict[str, Any]], ignored: bool) -> InstanceData:
    items = [item for item in instances if bool(item['ignore_flag']) == ignored]
    return InstanceData(
        bboxes=torch.tensor([item['bbox'] for item in items], dtype=torch.float32).view(-1, 4),
        labels=torch.tensor([item['bbox_label'] for item in items], dtype=torch.long),
    )
