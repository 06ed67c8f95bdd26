"""Tiles, crops, warps and sliding windows on the grid of a feature map."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import random_tensor
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

from mmllocnet.models import TimmBackbone
from mmllocnet.ops import ImageFeatures, ImageMaps, map_tiles, project_boxes
from mmllocnet.ops.tiling import plan_tiles
from mmllocnet.proposals import SlidingWindows

FLIPS = st.tuples(st.booleans(), st.booleans())


def make_shapes(min_side, max_side):
    return st.tuples(st.integers(min_side, max_side), st.integers(min_side, max_side))


def make_homography(shape, target_shape, flips):
    """A resize of ``(height, width)``, with the ``(vertical, horizontal)`` flips."""
    matrix = np.eye(3)
    for axis, side, target_side, is_flipped in zip((1, 0), shape, target_shape, flips):
        matrix[axis, axis] = (-1) ** is_flipped * target_side / side
        matrix[axis, 2] = is_flipped * target_side
    return matrix


def compute_cell_centres(shape, grid_shape, flips=(False, False)):
    """``(h, w, 2)``: the original's x and y at the centre of each cell of a flipped grid."""
    ys, xs = (
        ((np.arange(count) + 0.5) * side / count)[:: -1 if is_flipped else 1]
        for side, count, is_flipped in zip(shape, grid_shape, flips)
    )
    return np.stack(np.meshgrid(xs, ys), 2).astype(np.float32)


def make_coordinate_features(shape, grid_shape, flips=(False, False)):
    """Two maps with stride 14, whose tokens are their own coordinates and the negative."""
    tokens = torch.from_numpy(compute_cell_centres(shape, grid_shape, flips)).flatten(0, 1)
    input_shape = 14 * grid_shape[0], 14 * grid_shape[1]
    homography = make_homography(shape, input_shape, flips)
    return ImageFeatures([tokens, -tokens], [grid_shape] * 2, homography, input_shape)


@given(make_shapes(1, 200), st.integers(81, 1500), st.integers(0, 4))
def test_tiles_are_equal_and_within_the_limit_and_cover_the_grid(grid_shape, max_cells, overlap):
    tile_area, plan = 1, plan_tiles(grid_shape, max_cells, overlap)
    for side, windows in zip(grid_shape, plan):
        assert (windows[0].start, windows[-1].stop) == (0, side)
        assert all(a.start < b.start <= a.stop - overlap for a, b in pairwise(windows))
        (length,) = {x.stop - x.start for x in windows}
        tile_area *= length
    assert tile_area <= max_cells
    assert (len(plan[0]) * len(plan[1]) == 1) == (np.prod(grid_shape) <= max_cells)


@given(make_shapes(1, 24), st.integers(25, 100))
def test_tiles_do_not_change_the_maps_of_a_local_network(grid_shape, max_cells):
    def run_network(images):
        assert images[0, 0].numel() <= 2**2 * max_cells
        return [avg_pool2d(images, 2), avg_pool2d(images[:, :1], 2).sin()]

    images = random_tensor(2, 3, 2 * grid_shape[0], 2 * grid_shape[1])
    expected = [avg_pool2d(images, 2), avg_pool2d(images[:, :1], 2).sin()]
    assert_close(map_tiles(run_network, images, 2, max_cells, overlap=2), expected)


def test_tiles_are_blended_linearly_in_their_overlap():
    tile_values = iter([0.0, 3.0])
    (maps,) = map_tiles(
        lambda x: [torch.full_like(x, next(tile_values))], torch.zeros(1, 1, 4, 10), 1, 25, 2
    )
    assert_close(maps[0, 0], torch.tensor([0.0, 0, 0, 0, 1, 2, 3, 3, 3, 3]).expand(4, 10))


@torch.no_grad()
def test_a_transformer_sees_a_large_input_tile_by_tile():
    backbone = TimmBackbone(
        'test_vit', [0], pretrained=False, depth=1, dynamic_img_size=True, max_tile_patches=100
    ).eval()
    images = random_tensor(1, 3, 10 * 16, 16 * 16)
    (maps,), (left,), (right,) = map(backbone, (images, images[..., :160], images[..., -160:]))
    assert_close(maps[..., :6], left[..., :6])
    assert_close(maps[..., -6:], right[..., -6:])


@given(make_shapes(13, 40), FLIPS, st.floats(0.05, 0.95), st.floats(0.05, 0.95), st.integers(0, 99))
def test_a_crop_holds_its_anchor_and_keeps_tokens_aligned(grid_shape, flips, x, y, seed):
    features = make_coordinate_features((300, 500), grid_shape, flips)
    centre = torch.tensor([500 * x, 300 * y])
    anchors = torch.cat([centre - 5, centre + 5])[None]
    crop = features.crop(100, anchors, np.random.default_rng(seed))

    assert crop.grid_shapes == [(10, 10)] * 2 and crop.input_shape == (140, 140)
    assert torch.equal(crop.tokens[1], -crop.tokens[0])
    positions = project_boxes(crop.tokens[0].tile(2), crop.cell_homography)[:, :2]
    expected = compute_cell_centres((10, 10), (10, 10)).reshape(-1, 2)
    np.testing.assert_allclose(positions, expected, atol=1e-3)
    centre = project_boxes(centre.tile(2), crop.cell_homography)
    assert 0 < centre.min() <= centre.max() < 10


@pytest.mark.parametrize(
    'grid_shape, expected', [((11, 11), (11, 11)), ((4, 90), (4, 25)), ((90, 4), (25, 4))]
)
def test_a_crop_without_anchors_keeps_a_small_map_and_a_short_side(grid_shape, expected):
    crop = make_coordinate_features((300, 500), grid_shape).crop(100, torch.zeros(0, 4))
    assert crop.grid_shapes == [expected] * 2 and len(crop.tokens[0]) == np.prod(expected)


@given(make_shapes(60, 120), make_shapes(4, 8), FLIPS, st.integers(1, 3), st.sampled_from([1, 2]))
def test_a_warp_samples_the_original_at_each_pixel_s_centre(
    shape, grid_shape, flips, pixels_per_cell, value_scale
):
    homography = make_homography(shape, grid_shape, flips)
    image = ImageMaps(shape, [torch.zeros(1, *grid_shape)], homography, '')
    values = compute_cell_centres(shape, np.multiply(shape, value_scale))
    target_shape = np.multiply(grid_shape, pixels_per_cell)
    errors = image.warp(values, pixels_per_cell) - compute_cell_centres(shape, target_shape, flips)
    # In target pixels. The outermost ones are extrapolated.
    errors = np.abs(errors * (target_shape / shape)[::-1])
    assert errors[1:-1, 1:-1].max() < 0.1 and errors.max() < 0.5


def test_a_warp_averages_the_pixels_that_it_shrinks():
    stripes = np.tile(np.float32([1, 0, 0, 0, 0]), (20, 6))
    image = ImageMaps((20, 30), [torch.zeros(1, 4, 6)], np.diag([0.2, 0.2, 1]), '')
    np.testing.assert_allclose(image.warp(stripes), np.full((4, 6), 0.2), atol=1e-6)


def test_sliding_windows_overlap_by_half_and_end_at_the_border():
    fractions = SlidingWindows(sides=(2, 4, 8))([torch.zeros(1, 4, 7)])
    expected = [
        [0, 0, 7, 4],
        *([x, y, x + 2, y + 2] for x in (0, 2, 4, 5) for y in (0, 2)),
        *([x, 0, x + 4, 4] for x in (0, 2, 3)),
    ]
    assert_close(fractions * torch.tensor([7, 4, 7, 4]), torch.tensor(expected).float())


@given(make_shapes(1, 30), st.integers(1, 12))
def test_sliding_windows_are_distinct_squares_that_cover_the_map(grid_shape, side):
    fractions = SlidingWindows(sides=[side])([torch.zeros(1, *grid_shape)])
    windows = (fractions[1:] * torch.tensor(grid_shape[::-1] * 2)).round().int()
    is_covered = torch.zeros(grid_shape, dtype=torch.bool)
    for x1, y1, x2, y2 in windows.tolist():
        assert is_covered[y1:y2, x1:x2].shape == (side, side)
        is_covered[y1:y2, x1:x2] = True
    assert fractions[0].tolist() == [0, 0, 1, 1]
    assert len(set(map(tuple, windows.tolist()))) == len(windows)
    assert is_covered.all() == (side <= min(grid_shape))
