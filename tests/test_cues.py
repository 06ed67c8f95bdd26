"""The cues of the multi-cue miner, and the masks that it makes of heatmaps."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from strategies import random_tensor
from torch.testing import assert_close

from mmllocnet.mining import InstanceGrouper
from mmllocnet.mining.cues import (
    Segments,
    compare_segments,
    compute_prompt_cue,
    compute_prompt_margins,
    compute_rarity,
    compute_segments,
)
from mmllocnet.mining.heatmap import compute_tight_box
from mmllocnet.mining.masks import find_parts, measure_edge_strength, pool_to_cells, refine_heatmap

SHIP, SEA, SKY, COW, GRASS = torch.eye(5)


def make_segments(*images):
    """Each image has an interior object, and two background segments that share the border."""
    means = torch.stack([torch.stack(image) for image in images])
    areas, borders = torch.tensor([[0.2, 0.4, 0.4], [0, 0.5, 0.5]])[:, None].expand(
        2, len(means), 3
    )
    return Segments(means, areas, borders)


def find_boxes(heatmap, threshold=0.6, min_peak=0.35, neck_ratio=0.4):
    parts = find_parts(heatmap, threshold, min_peak, neck_ratio)
    return sorted(compute_tight_box(part).tolist() for part in parts)


def test_an_object_of_one_token_gets_its_own_segment():
    tokens = SEA + 0.05 * random_tensor(8, 10, 5)
    tokens[3, 4] = SHIP
    segments, indices = compute_segments(tokens.flatten(0, 1), (8, 10), torch.eye(5))
    indices = indices.view(8, 10)
    assert (indices == indices[3, 4]).sum() == 1
    assert_close(segments.means[indices[3, 4]], SHIP)
    border = torch.cat([indices[0], indices[-1], indices[1:-1, 0], indices[1:-1, -1]])
    segment_count = len(segments.means)
    assert_close(segments.areas, indices.flatten().bincount(minlength=segment_count) / 80)
    assert_close(segments.borders, border.bincount(minlength=segment_count) / 32)


def test_contrast_rejects_common_segments_and_interiority_rejects_the_context():
    others = make_segments(*[(SHIP, SEA, SKY)] * 2, *[(COW, GRASS, SKY)] * 2)
    has_tag = torch.tensor([[True, True, False, False]])
    contrast, interiority = compare_segments(torch.stack([SHIP, SEA, SKY]), others, has_tag)
    assert contrast[0].tolist() == pytest.approx([1, 1, math.log(2) / 20], abs=1e-4)
    assert interiority[0].tolist() == pytest.approx([1.1, 0.02, 0.02], abs=1e-3)


def test_images_of_an_unrelated_class_do_not_raise_the_contrast_of_a_shared_context():
    related = [(SHIP, SEA, SKY)] * 2 + [(COW, SEA, SKY)]
    contrasts = []
    for images in (related, related + [(COW, GRASS, GRASS)] * 20):
        has_tag = torch.arange(len(images))[None] < 2
        means = torch.stack([SHIP, SEA])
        contrasts.append(compare_segments(means, make_segments(*images), has_tag)[0])
    assert_close(contrasts[1], contrasts[0])
    assert contrasts[1][0, 0] > 20 * contrasts[1][0, 1]


def test_a_cue_is_uniform_without_the_images_that_it_needs():
    others, has_tag = make_segments((SHIP, SEA, SKY)), torch.tensor([[True], [False]])
    contrast, interiority = compare_segments(torch.stack([SHIP, SEA]), others, has_tag)
    assert contrast.tolist() == [[1, 1], [1, 1]]
    assert_close(interiority, torch.tensor([[1.1, 0.02], [1, 1]]), atol=1e-3, rtol=0)


def test_rarity_is_the_cosine_distance_to_the_mean_direction():
    tokens = torch.stack([9 * SHIP, SHIP, SHIP, SEA, SEA, 2 * SEA, SEA])
    assert compute_rarity(tokens).tolist() == pytest.approx([1 - 3 / 5] * 3 + [1 - 4 / 5] * 4)


def test_a_tag_s_prompt_competes_with_the_other_tags_and_the_backgrounds_alone():
    logits = torch.tensor([[1.0, 90, 2, 3, 4], [5, 90, 1, 1, 1]]).log()
    expected = torch.tensor([[2 / 10, 1 / 8], [1 / 10, 5 / 8]])
    assert_close(compute_prompt_cue(logits, [2, 0], num_classes=3), expected)


def test_a_prompt_s_margin_is_the_mean_over_its_three_best_tokens():
    logits = torch.tensor([[9.0, 0, 1, 3], [5, 0, 2, 0], [1, 0, 1, 1], [0, 0, 7, 7]])
    assert compute_prompt_margins(logits, 2).tolist() == pytest.approx([(6 + 3 + 0) / 3, -6 / 3])
    assert compute_prompt_margins(logits[:1], 2).tolist() == [6, -3]


def test_colours_remove_the_halo_of_a_small_object():
    heatmap, pixels = np.zeros((10, 12), np.float32), np.full((30, 36, 3), 120, np.uint8)
    heatmap[3:7, 4:8], pixels[12:18, 15:21] = 1, (200, 30, 30)
    assert find_boxes(refine_heatmap(heatmap, pixels, strength=0)) == [[12, 9, 24, 21]]
    assert find_boxes(refine_heatmap(heatmap, pixels, strength=0.75)) == [[15, 12, 21, 18]]


@pytest.mark.parametrize(
    'neck_width, neck_ratio, part_count', [(3, 0.4, 2), (11, 0.4, 1), (3, 0, 1), (11, 0.9, 2)]
)
def test_a_mask_is_split_at_a_narrow_neck(neck_width, neck_ratio, part_count):
    heatmap = np.zeros((21, 40), np.float32)
    heatmap[3:18, 3:18] = heatmap[3:18, 22:37] = 1
    heatmap[10 - neck_width // 2 : 11 + neck_width // 2, 18:22] = 1
    expected = [[3, 3, 37, 18]] if part_count == 1 else [[3, 3, 20, 18], [20, 3, 37, 18]]
    # The cut may be anywhere in the neck.
    np.testing.assert_allclose(find_boxes(heatmap, neck_ratio=neck_ratio), expected, atol=2)
    assert sum(map(len, find_parts(heatmap, 0.6, 0.35, neck_ratio))) == heatmap.sum()


def test_edge_strength_is_the_slope_at_the_threshold():
    heatmap = np.tile([0.0, 0.9, 1.1, 2.0], (12, 1))
    # 12 crossings of a step, relative to the peak of 2, over 12 + 4.
    strengths = [measure_edge_strength(heatmap, threshold) for threshold in (0.2, 0.5, 0.8)]
    assert strengths == pytest.approx([0.45 * 0.75, 0.1 * 0.75, 0.45 * 0.75])
    assert measure_edge_strength(np.zeros((3, 3)), 0.5) == 0


def test_the_threshold_is_relative_to_the_nearest_peak():
    heatmap = np.zeros((10, 60), np.float32)
    heatmap[1:8, 1:8] = 0.5
    heatmap[2:7, 2:7], heatmap[2:7, 22:27], heatmap[2:7, 42:47] = 1, 0.5, 0.2
    assert find_boxes(heatmap) == [[2, 2, 7, 7], [22, 2, 27, 7]]


@given(arrays(bool, (7, 9), elements=st.booleans(), fill=st.nothing()))
def test_without_splitting_the_parts_are_the_connected_components(mask):
    mask[:2, :2] = True
    labels, count = ndimage.label(mask)
    components = [np.argwhere(labels == label).tolist() for label in range(1, count + 1)]
    parts = find_parts(mask.astype(np.float32), 0.5, 0.5, neck_ratio=0)
    assert sorted(sorted(x.tolist()) for x in parts) == [x for x in components if len(x) >= 4]


def test_a_heatmap_without_an_object_still_gives_one_part():
    heatmap = np.zeros((6, 9), np.float32)
    assert find_boxes(heatmap) == [[0, 0, 9, 6]]
    heatmap[2, 8] = 1
    assert find_boxes(heatmap) == [[8, 2, 9, 3]]


def test_pooling_keeps_the_cells_that_are_mostly_covered_or_else_the_best():
    mask = np.zeros((9, 12), bool)
    mask[3:6, 2:8] = True
    assert pool_to_cells(np.argwhere(mask)).tolist() == [[1, 1], [1, 2]]
    assert pool_to_cells(np.array([[4, 2], [4, 3], [4, 4]])).tolist() == [[1, 1]]


@pytest.mark.parametrize('side, gap, part_count', [(18, 4, 1), (18, 7, 2), (9, 1, 2)])
def test_the_grouper_joins_only_large_pieces_that_are_near(side, gap, part_count):
    grouper = InstanceGrouper(layer=0, max_join_distance=0.3)
    grouper.axes = torch.ones(1, 1)
    piece = np.argwhere(np.ones((side, side)))
    parts = grouper([torch.zeros(1, 6, 16)], [piece, piece + [0, side + gap]], scale=3)
    assert list(map(len, parts)) == [2 * side**2 // part_count] * part_count
