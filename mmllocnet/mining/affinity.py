"""Initial instances from self-supervised features: a better ``D_r(p)`` for the heatmap.

On such features, phase one's top regions are small patches inside the object. They are poor
boxes and good seeds: here a region votes for the tokens that resemble it, rather than for
the pixels that it covers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import (
    Instances,
    ScoredRegions,
    box_mean,
    clip_boxes,
    make_image_box,
    project_boxes,
    upload,
)
from .heatmap import compute_tight_box, find_components
from .protocols import ImageSample
from .token_models import (
    Objectness,
    TokenClassifier,
    compute_affinity,
    diffuse_values,
    normalize_peaks,
    normalize_tokens,
)


def _flatten_tokens(feature_map: Tensor) -> Tensor:
    """``(D, h, w)`` to ``(h * w, D)`` float32."""
    return feature_map.flatten(1).T.float()


def compute_seed_heatmaps(scored: ScoredRegions, tags: Sequence[int]) -> Tensor:
    """``(T, N)`` affinity to the score-weighted mean of the regions' mean tokens."""
    feature_map = scored.feats[-1]
    unit_tokens = normalize_tokens(_flatten_tokens(feature_map))
    boxes, scores = scored.average_views()
    rois = upload(F.pad(project_boxes(boxes[:, 0], scored.homography), (1, 0)), feature_map.device)
    means = box_mean(unit_tokens.T.unflatten(1, feature_map.shape[1:])[None], rois)
    weights = upload(normalize_peaks(scores[:, list(tags)].T), feature_map.device)
    return compute_affinity(unit_tokens, weights @ means)


@TASK_UTILS.register_module()
@dataclass
class AffinityMiner:
    """Several instances per tag, from heatmaps over the backbone's last map.

    Args:
        threshold: The paper's T, as a fraction of the peak.
        denoise: Replace each image's heatmap by a token classifier fitted to them all.
        recentre: Move each prototype from its seed to the object-like part of its heatmap,
            and denoise again. Seeds often lie where an object meets its usual context.
        diffusion_steps: How many times a denoised heatmap is smoothed between similar tokens.
        temperature: Of that similarity. A higher one spreads a part's value to its whole.
        grouper: Config of what splits and joins components. None takes them as they are.
        halo: Tokens next to an object resemble it, so boxes shrink by this many cells.
        min_mass: Instances with less mass than this fraction of a tag's largest are dropped.
        max_instances: The maximum number of instances of one tag.
    """

    threshold: float = 0.4
    denoise: bool = True
    recentre: bool = True
    diffusion_steps: int = 3
    temperature: float = 0.12
    grouper: dict[str, Any] | None = None
    halo: float = 0.4
    min_mass: float = 0.1
    max_instances: int = 8

    SAMPLE_TOKENS = 150_000

    def __post_init__(self) -> None:
        self._grouper = None if self.grouper is None else TASK_UTILS.build(self.grouper)

    def fit(self, images: ImageSample) -> None:
        """Fit the token models, in up to three passes."""
        if self.denoise:
            self._fit_classifier(images)
        if self._grouper is None:
            return
        if self.denoise:
            results = images.map_features(lambda feats, tags: (feats, self._denoise(feats, tags)))
        else:
            results = images.map(lambda x, tags: (x.feats, self.compute_heatmaps(x, tags)))
        for feats, heatmaps in results:
            for heatmap in heatmaps:
                self._grouper.collect(feats, find_components(heatmap, self.threshold))
        self._grouper.fit()

    def _fit_classifier(self, images: ImageSample) -> None:
        token_count = self.SAMPLE_TOKENS // len(images) + 1
        classifier, objectness = TokenClassifier(0.3, 0.05), Objectness()
        for scored, tags, heatmaps in images.map(lambda *x: (*x, compute_seed_heatmaps(*x))):
            classifier.collect(scored.feats[-1].flatten(1).T, heatmaps, tags, token_count)
            if tags:
                objectness.collect(scored.feats[0].flatten(1).T, (heatmaps > 0.3).any(0))
        num_classes = scored.scores.shape[-1]
        classifier.fit(num_classes)
        self._classifier = classifier
        if not self.recentre:
            return

        def recentre(feats: Sequence[Tensor], tags: Sequence[int]) -> tuple[Any, ...]:
            tokens = _flatten_tokens(feats[-1])
            unit_tokens = normalize_tokens(tokens)
            weights = classifier(tokens, tags) * objectness(_flatten_tokens(feats[0])) ** 2
            prototypes = normalize_peaks(weights) ** 2 @ unit_tokens
            return tokens, compute_affinity(unit_tokens, prototypes), tags

        objectness.fit()
        self._classifier = TokenClassifier(0.35, 0.1)
        for tokens, heatmaps, tags in images.map_features(recentre):
            self._classifier.collect(tokens, heatmaps, tags, token_count)
        self._classifier.fit(num_classes)

    def compute_heatmaps(self, scored: ScoredRegions, tags: Sequence[int]) -> Tensor:
        """``(T, h, w)`` values in [0, 1] on the CPU, on the grid of the backbone's last map."""
        if self.denoise:
            return self._denoise(scored.feats, tags)
        heatmaps = compute_seed_heatmaps(scored, tags).clamp(min=0)
        return heatmaps.unflatten(1, scored.feats[-1].shape[1:]).cpu()

    def _denoise(self, feats: Sequence[Tensor], tags: Sequence[int]) -> Tensor:
        """The token classifier's probabilities, diffused between similar tokens."""
        tokens = _flatten_tokens(feats[-1])
        heatmaps = self._classifier(tokens, tags)
        if tags:
            heatmaps = diffuse_values(heatmaps, tokens, self.temperature, self.diffusion_steps)
        return heatmaps.unflatten(1, feats[-1].shape[1:]).cpu()

    def __call__(self, scored: ScoredRegions, tags: Sequence[int]) -> Instances:
        """One image's instances, in original pixels."""
        instances = []
        for tag, heatmap in zip(tags, self.compute_heatmaps(scored, tags)):
            parts = find_components(heatmap, self.threshold)
            if self._grouper is not None:
                parts = self._grouper(scored.feats, parts)
            values = heatmap.numpy()
            masses = np.array([np.square(values[tuple(cells.T)]).sum() + 1e-20 for cells in parts])
            ratios = masses / masses.max()
            order = np.argsort(-ratios, kind='stable')[: self.max_instances]
            order = order[ratios[order] >= self.min_mass]
            boxes = torch.stack([compute_tight_box(parts[index]) for index in order])
            scores = torch.from_numpy(np.sqrt(ratios[order]) * min(values.max(), 1)).float()
            instances.append(Instances.from_label(tag, boxes, scores))
        boxes, labels, scores = Instances.concat(instances)
        boxes = self._remove_halo(boxes, scored.feats[-1].shape[1:])
        boxes = clip_boxes(project_boxes(boxes, np.linalg.inv(scored.homography)), scored.shape)
        return Instances(boxes, labels, scores)

    def _remove_halo(self, boxes: Tensor, grid_shape: Sequence[int]) -> Tensor:
        margin = (0.2 * (boxes[:, 2:] - boxes[:, :2])).clamp(max=self.halo)
        # An edge on the image's border has no halo.
        return boxes + torch.cat([margin, -margin], 1) * (boxes != make_image_box(grid_shape))
