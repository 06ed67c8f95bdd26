"""Fusing the cues into heatmaps, on the sample of images to which a miner is fitted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import ImageMaps, ScoredRegions, compute_statistics, sample_tokens
from .cues import (
    Segments,
    compare_segments,
    compute_prompt_cue,
    compute_prompt_margins,
    compute_rarity,
    compute_segments,
)
from .heatmap import object_heatmap
from .protocols import ImageSample
from .token_models import add_ridge, compute_affinity, normalize_peaks, normalize_tokens

# The exponent of each cue in their product.
CUE_WEIGHTS = dict(phase_one=0.3, prompt=1.0, contrast=0.5, rarity=1.0, interiority=0.5)

_PROMPT_IMAGES_PER_CLASS, _MAX_PROMPT_IMAGES = 8, 240
# In logits. A name that means nothing to CLIP mostly trails the best background by more.
_MIN_PROMPT_MARGIN = -0.5
_SEGMENT_DIMS = 96
# An image is compared with this many others at most, so that time grows linearly.
_MAX_COMPARED_IMAGES = 600


class Standardizer(NamedTuple):
    """Of the channels of the backbone's last map."""

    mean: Tensor
    std: Tensor

    def __call__(self, feats: Sequence[Tensor]) -> Tensor:
        """``(h * w, D)`` standardised tokens of the last of the ``(D_i, h_i, w_i)`` maps."""
        return (feats[-1].flatten(1).T - self.mean) / self.std


class SeedModel:
    """Finds the most object-like tokens for each tag, and those in the image that resemble them.

    Args:
        images: The sample. They are compared with each other.
        prompts: A :class:`CLIPPromptScorer`, or None.
        cue_weights: As ``CUE_WEIGHTS``.

    Attributes:
        standardize: Fitted to the sample.
        prompted_labels: The classes whose names the image-text model recognises in their images.
    """

    def __init__(self, images: ImageSample, prompts: Any, cue_weights: dict[str, float]) -> None:
        self.images, self.cue_weights, self.num_classes = images, cue_weights, len(images.classes)
        count = max(25_000 // len(images), 1)
        tokens = torch.cat(list(images.map_images(lambda x, _: sample_tokens(x.feats[-1], count))))
        self.standardize = Standardizer(*compute_statistics(tokens))
        tokens = self.standardize([tokens.T[..., None]])
        self._axes = torch.linalg.eigh((tokens.T @ tokens).cpu())[1][:, -_SEGMENT_DIMS:].to(tokens)
        self._prompt_weights: Tensor | None = None
        self.prompted_labels: list[int] = []
        if prompts is not None and prompts.is_available:
            self._fit_prompts(prompts)
        self._fit_segments()

    def _fit_prompts(self, prompts: Any) -> None:
        """Regress the prompts' logits on the tokens, so that only a few images need CLIP."""
        count = int(np.clip(_MAX_PROMPT_IMAGES // self.num_classes, 1, _PROMPT_IMAGES_PER_CLASS))
        images = self.images.sample(count)
        prompts.prepare(images.classes, self._axes.device)

        def accumulate(image: ImageMaps, _: Sequence[int]) -> Tensor:
            maps = prompts.score_patches(image.img_path)
            maps = (maps - maps.mean(0)).numpy()
            logits = self._axes.new_tensor(np.stack([image.warp(x).ravel() for x in maps], 1))
            inputs = F.pad(self.standardize(image.feats), (0, 1), value=1.0)
            return inputs.T @ torch.cat([inputs, logits], 1)

        sums: Any = sum(images.map_images(accumulate, 'Prompts'))
        prompts.release()
        gram, moments = sums.tensor_split([len(sums)], 1)
        self._prompt_weights = torch.linalg.solve(add_ridge(gram, 0.01), moments)

    def _score_prompts(self, tokens: Tensor) -> Tensor:
        assert self._prompt_weights is not None
        return tokens @ self._prompt_weights[:-1] + self._prompt_weights[-1]

    def _fit_segments(self) -> None:
        def describe(image: ImageMaps, tags: Sequence[int]) -> tuple[Any, ...]:
            tokens = self.standardize(image.feats)
            has_tag, margins = tokens.new_zeros(2, self.num_classes)
            has_tag[list(tags)], margins[:] = 1, -torch.inf
            if self._prompt_weights is not None:
                margins = compute_prompt_margins(self._score_prompts(tokens), self.num_classes)
            segments, indices = compute_segments(tokens, image.feats[-1].shape[1:], self._axes)
            return image.img_path, segments, indices.byte(), has_tag.bool(), margins

        paths, segments, self._indices, *fields = zip(*self.images.map_images(describe))
        self._positions = {path: position for position, path in enumerate(paths)}
        self._segments = Segments(*map(torch.stack, zip(*segments)))
        self._has_tag, margins = (torch.stack(field, 1) for field in fields)
        self._ranks = torch.randperm(len(paths)).to(margins.device)
        medians = margins.masked_fill(~self._has_tag, torch.nan).nanmedian(1).values
        self.prompted_labels = (medians > _MIN_PROMPT_MARGIN).nonzero()[:, 0].tolist()

    def compute_heatmaps(
        self, image: ImageMaps, tags: Sequence[int], scored: ScoredRegions | None = None
    ) -> tuple[Tensor, Tensor]:
        """An image of the sample's ``(n, D)`` tokens, and its ``(T, n)`` heatmaps with peak 1.

        With ``scored``, phase one's output for the image, that is a cue too.
        """
        tokens, position = self.standardize(image.feats), self._positions[image.img_path]
        if not tags:
            return tokens, tokens.new_zeros(0, len(tokens))
        has_tag = self._has_tag[list(tags)]
        is_compared = has_tag.any(0) | (self._ranks < _MAX_COMPARED_IMAGES)
        is_compared[position] = False
        others = Segments(*(field[is_compared] for field in self._segments))
        contrast, interiority = compare_segments(
            self._segments.means[position], others, has_tag[:, is_compared]
        )
        indices = self._indices[position].long()
        cues = dict(
            contrast=contrast[:, indices],
            interiority=interiority[:, indices],
            rarity=compute_rarity(tokens)[None],
        )
        if self.prompted_labels:
            cue = compute_prompt_cue(self._score_prompts(tokens), tags, self.num_classes)
            cue[[tag not in self.prompted_labels for tag in tags]] = 1
            cues['prompt'] = cue
        if scored is not None:
            cues['phase_one'] = _compute_votes(scored, tags).to(tokens)
            # Phase one learns nothing about a tag that every image has.
            cues['phase_one'][has_tag.all(1)] = 1
        seeds: Any = 1
        for name, cue in cues.items():
            seeds = seeds * normalize_peaks(cue) ** self.cue_weights[name]
        unit_tokens = normalize_tokens(tokens)
        return tokens, compute_affinity(unit_tokens, normalize_peaks(seeds) ** 2 @ unit_tokens)


def _compute_votes(scored: ScoredRegions, tags: Sequence[int]) -> Tensor:
    """``(T, n)``: the paper's heatmap of phase one's regions, at each token."""
    boxes, scores = scored.average_views()
    votes = (object_heatmap(boxes[:, tag], scores[:, tag], scored.shape) for tag in tags)
    return torch.from_numpy(np.stack([scored.image.warp(x.numpy()).ravel() for x in votes]))
