"""Initial instances from several cues, for objects whose surroundings predict their tag too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import ImageMaps, Instances, ScoredRegions, clip_boxes, map_tiles, project_boxes
from ..utils.errors import InputError
from ..utils.images import read_image
from .heatmap import compute_tight_box
from .masks import PIXELS_PER_CELL, find_parts, measure_edge_strength, pool_to_cells, refine_heatmap
from .protocols import ImageSample
from .seeds import CUE_WEIGHTS, SeedModel
from .token_models import TokenClassifier, diffuse_values

_SAMPLE_TOKENS = 100_000
_MAX_DIFFUSION_CELLS = 1100
_MASK_IMAGES = 400


@TASK_UTILS.register_module()
@dataclass
class MultiCueMiner:
    """Every instance of each tag: cues, a token classifier, pixel masks, and their boxes.

    Args:
        prompts: Config of what scores patches against the class names. None uses no names.
        cue_weights: Exponents that replace those of ``CUE_WEIGHTS``. 0 removes a cue.
        temperature: Of the similarity by which heat spreads between tokens. 0 spreads none.
        colour_weight: The ``strength`` of :func:`refine_heatmap`.
        thresholds: The candidates for the paper's T. Each class gets the one at which its
            heatmaps fall most steeply, as they do at an object's outline.
        min_peak: As a fraction of that threshold. It and ``neck_ratio`` are for
            :func:`find_parts`.
        grouper: Config of what splits and joins the parts. None takes them as they are.
        min_mass: Instances with less mass than this fraction of a tag's largest are dropped.
        max_instances: The maximum number of instances of one tag.

    Attributes:
        prompted_classes: After :meth:`fit`, the names that were used as prompts.
    """

    prompts: dict[str, Any] | None = None
    cue_weights: dict[str, float] = field(default_factory=dict)
    temperature: float = 0.09
    colour_weight: float = 0.75
    thresholds: Sequence[float] = (0.5, 0.6, 0.7)
    min_peak: float = 0.55
    neck_ratio: float = 0.4
    grouper: dict[str, Any] | None = None
    min_mass: float = 0.05
    max_instances: int = 300

    def __post_init__(self) -> None:
        if unknown := set(self.cue_weights) - set(CUE_WEIGHTS):
            raise InputError(
                f'cue_weights has {sorted(unknown)}; the cues are {list(CUE_WEIGHTS)}.'
            )
        uses_prompts = self.prompts and self.cue_weights.get('prompt') != 0
        self._prompts = TASK_UTILS.build(self.prompts) if uses_prompts else None
        self._grouper = TASK_UTILS.build(self.grouper) if self.grouper else None
        self.prompted_classes: list[str] = []

    def fit(self, images: ImageSample) -> None:
        """Fit the token classifier to the cues' heatmaps, then the thresholds and the grouper."""
        seeds = SeedModel(images, self._prompts, {**CUE_WEIGHTS, **self.cue_weights})
        self.prompted_classes = [images.classes[label] for label in seeds.prompted_labels]
        self._standardize, self._classifier = seeds.standardize, TokenClassifier(0.5, 0.2)
        if seeds.cue_weights['phase_one']:
            results = images.map(lambda x, tags: (*seeds.compute_heatmaps(x.image, tags, x), tags))
        else:
            results = images.map_images(lambda x, tags: (*seeds.compute_heatmaps(x, tags), tags))
        for tokens, heatmaps, tags in results:
            self._classifier.collect(tokens, heatmaps, tags, _SAMPLE_TOKENS // len(images) + 1)
        self._classifier.fit(len(images.classes))
        self._fit_masks(images.sample(_MASK_IMAGES // len(images.classes) + 1))

    def _fit_masks(self, images: ImageSample) -> None:
        """Select each class's threshold, and fit the grouper to components at the median one."""

        def describe(image: ImageMaps, tags: Sequence[int]) -> tuple[Any, ...]:
            heatmaps = self.compute_heatmaps(image, tags)
            strengths = [[measure_edge_strength(x, t) for t in self.thresholds] for x in heatmaps]
            parts = (find_parts(x, 0, median(self.thresholds), neck_ratio=0) for x in heatmaps)
            return image.feats, zip(tags, strengths, [list(map(pool_to_cells, x)) for x in parts])

        totals = np.zeros((len(images.classes), len(self.thresholds)))
        for feats, results in images.map_images(describe):
            for tag, strengths, components in results:
                totals[tag] += np.divide(strengths, max(strengths) + 1e-9)
                if self._grouper is not None:
                    self._grouper.collect(feats, components)
        self._thresholds = [self.thresholds[index] for index in totals.argmax(1)]
        if self._grouper is not None:
            self._grouper.fit()

    def compute_heatmaps(self, image: ImageMaps, tags: Sequence[int]) -> list[np.ndarray]:
        """For each tag, values in [0, 1] with ``PIXELS_PER_CELL`` to a cell of the last map."""
        if not tags:
            return []
        feature_map = image.feats[-1]
        heatmaps = self._classifier(self._standardize(image.feats), tags)
        heatmaps = heatmaps.unflatten(1, feature_map.shape[1:])
        if self.temperature:
            heatmaps = self._diffuse(heatmaps, feature_map)
        enough_pixels = feature_map[0].numel() * PIXELS_PER_CELL**2
        pixels = image.warp(read_image(image.img_path, enough_pixels).pixels, PIXELS_PER_CELL)
        return [refine_heatmap(x, pixels, self.colour_weight) for x in heatmaps.cpu().numpy()]

    def _diffuse(self, heatmaps: Tensor, feature_map: Tensor) -> Tensor:
        """One step of diffusion, within tiles since its cost is quadratic."""

        def diffuse_tile(tile: Tensor) -> list[Tensor]:
            values, tokens = tile[0].flatten(1).tensor_split([len(heatmaps)])
            values = diffuse_values(values, tokens.T, self.temperature)
            return [values.unflatten(1, tile.shape[2:])[None]]

        maps = torch.cat([heatmaps, feature_map.float()])[None]
        return map_tiles(diffuse_tile, maps, 1, _MAX_DIFFUSION_CELLS)[0][0]

    def find_instances(self, image: ImageMaps, tags: Sequence[int]) -> Instances:
        """One image's instances, in cells of the last map."""
        instances = []
        for tag, heatmap in zip(tags, self.compute_heatmaps(image, tags)):
            threshold = self._thresholds[tag]
            parts = find_parts(heatmap, threshold, self.min_peak * threshold, self.neck_ratio)
            if self._grouper is not None:
                parts = self._grouper(image.feats, parts, PIXELS_PER_CELL)
            values = [heatmap[tuple(part.T)] for part in parts]
            masses = np.array([np.square(x).sum() + 1e-20 for x in values])
            scores = np.sqrt(masses / masses.max()) * [x.max() for x in values]
            order = np.argsort(-scores, kind='stable')
            order = order[masses[order] >= self.min_mass * masses.max()][: self.max_instances]
            boxes = torch.stack([compute_tight_box(parts[i]) for i in order]) / PIXELS_PER_CELL
            instances.append(Instances.from_label(tag, boxes, torch.tensor(scores[order]).float()))
        return Instances.concat(instances)

    def __call__(self, scored: ScoredRegions, tags: Sequence[int]) -> Instances:
        """One image's instances, in original pixels."""
        boxes, labels, scores = self.find_instances(scored.image, tags)
        boxes = clip_boxes(project_boxes(boxes, np.linalg.inv(scored.homography)), scored.shape)
        return Instances(boxes, labels, scores)
