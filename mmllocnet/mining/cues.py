"""Evidence of where a tagged object is. No cue is right everywhere, but their errors differ."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_SEGMENTS = 24
_MATCH_TEMPERATURE = 0.1


class Segments(NamedTuple):
    """K clusters of the tokens of one image, or of N images in a leading dimension.

    Attributes:
        means: ``(K, D)`` unit vectors.
        areas: ``(K,)`` fractions of the image's tokens.
        borders: ``(K,)`` fractions of the tokens on the image's border.
    """

    means: Tensor
    areas: Tensor
    borders: Tensor


def compute_segments(
    tokens: Tensor, grid_shape: Sequence[int], axes: Tensor
) -> tuple[Segments, Tensor]:
    """Cluster ``(h * w, D)`` tokens along ``(D, d)`` axes, and give each one's segment too."""
    points = F.normalize(tokens @ axes, dim=1)
    # Farthest points first, so that a small object gets a segment of its own.
    centres = points[None, len(points) // 2]
    similarities = points @ centres[0]
    for _ in range(NUM_SEGMENTS - 1):
        centres = torch.cat([centres, points[similarities.argmin()][None]])
        similarities = torch.maximum(similarities, points @ centres[-1])
    for _ in range(4):
        indices = (points @ centres.T).argmax(1)
        members = F.one_hot(indices, NUM_SEGMENTS).T.float()
        centres = F.normalize(members @ points, dim=1)
    is_border = tokens.new_ones(tuple(grid_shape))
    is_border[1:-1, 1:-1] = 0
    borders = members @ is_border.flatten() / is_border.sum()
    return Segments(F.normalize(members @ tokens, dim=1), members.mean(1), borders), indices


def compare_segments(means: Tensor, others: Segments, has_tag: Tensor) -> tuple[Tensor, Tensor]:
    """Two cues for each of T tags and K segments, from their matches in N other images.

    Args:
        means: ``(K, D)``, of one image's segments.
        others: The other images' segments.
        has_tag: ``(T, N)``.

    Returns:
        ``(T, K)`` *contrast*: how much better the matches are in images with the tag than in
        those without. And ``(T, K)`` *interiority*: how much the matches avoid the image's
        border, which sea, grass and other surroundings do not. Both are positive.
    """
    similarities = torch.einsum('kd,njd->knj', means, others.means)
    best, weights = similarities.amax(2), (similarities / _MATCH_TEMPERATURE).softmax(2)
    borders, areas = ((weights * x).sum(2) for x in (others.borders, others.areas))
    contrast, interiority = means.new_ones(2, len(has_tag), len(means))
    for row, is_positive in enumerate(has_tag):
        if not is_positive.any():
            continue
        # The better half, since one class can have several appearances.
        count = max(int(is_positive.sum()) // 2, 1)
        matches, indices = best.masked_fill(~is_positive, -2).topk(count)
        ratios = borders.gather(1, indices).sum(1) / areas.gather(1, indices).sum(1).clamp(min=1e-9)
        interiority[row] = (1.1 - ratios).clamp(min=0.02)
        # The best of the rest, so that images of an unrelated class change little.
        rivals = best[:, ~is_positive]
        if rivals.numel():
            rivals = rivals.topk(min(count, rivals.shape[1])).values
            contrast[row] = F.softplus(matches.mean(1) - rivals.mean(1), beta=20)
    return contrast, interiority


def compute_rarity(tokens: Tensor) -> Tensor:
    """``(n,)`` in [0, 2]: how unlike the rest of its image each of ``(n, D)`` tokens is."""
    unit_tokens = F.normalize(tokens, dim=1)
    return (1 - unit_tokens @ F.normalize(unit_tokens.mean(0), dim=0)).clamp(min=0)


def compute_prompt_cue(logits: Tensor, tags: Sequence[int], num_classes: int) -> Tensor:
    """``(T, n)`` probabilities of the tags against the backgrounds, from ``(n, C + B)`` logits."""
    return torch.cat([logits[:, list(tags)], logits[:, num_classes:]], 1).softmax(1).T[: len(tags)]


def compute_prompt_margins(logits: Tensor, num_classes: int) -> Tensor:
    """``(C,)``: by how much each name beats all backgrounds in an image's three best tokens."""
    margins = logits[:, :num_classes] - logits[:, num_classes:].amax(1, keepdim=True)
    return margins.topk(min(3, len(margins)), 0).values.mean(0)
