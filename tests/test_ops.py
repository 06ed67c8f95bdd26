import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from strategies import boxes, random_tensor
from torch.testing import assert_close

from mmllocnet import ops
from mmllocnet.ops.box_mean import gather_box_mean


@given(boxes(), boxes())
def test_iou_equals_torchvision(a, b):
    assert_close(ops.iou(a, b), torchvision.ops.box_iou(a, b))


def test_clip_cuts_each_edge_to_its_own_side():
    clipped = ops.clip_boxes(torch.tensor([[-5.0, 3, 50, 50], [4, 5, 6, 7]]), (20, 30))
    assert clipped.tolist() == [[0, 3, 30, 20], [4, 5, 6, 7]]


@given(boxes(), st.floats(0.1, 9), st.floats(0.1, 9), st.booleans())
def test_projection_is_undone_by_the_inverse(original, sx, sy, flip):
    matrix = np.array([[-sx if flip else sx, 0, 300], [0, sy, -7], [0, 0, 1]])
    with torch.autocast('cpu'):
        back = ops.project_boxes(ops.project_boxes(original, matrix), np.linalg.inv(matrix))
    assert_close(back, original, atol=1e-2, rtol=0)


@given(boxes(max_count=1), boxes(max_count=1))
def test_deltas_reach_their_target(start, target):
    assert_close(
        ops.apply_deltas(start, ops.compute_deltas(start, target)), target, atol=1e-3, rtol=0
    )


def test_box_mean_weights_cells_by_their_covered_fraction():
    feats = torch.tensor([[[[1.0, 2], [3, 4]]]])
    rois = torch.tensor([[0, 0, 0, 2, 2], [0, 0.5, 0, 2, 1], [0, 1, 1, 3, 2]])
    assert_close(ops.box_mean(feats, rois)[:, 0], torch.tensor([2.5, (0.5 + 2) / 1.5, 4 / 2]))


def compute_outputs_and_gradients(function, features, *args):
    features = features.clone().requires_grad_()
    output = function(features, *args)
    # Small whole numbers add up exactly in every precision.
    output.backward(random_tensor(*output.shape, seed=1).sign().to(output.dtype))
    return output.detach().float(), features.grad.float()


def compute_dense_box_mean(feats, rois):
    def compute_coverage(low, high, size):
        cells = torch.arange(size)
        return (high[:, None] - cells).clamp(0, 1) - (low[:, None] - cells).clamp(0, 1)

    indices, x1, y1, x2, y2 = rois.unbind(1)
    rows, columns = (
        compute_coverage(y1, y2, feats.shape[2]),
        compute_coverage(x1, x2, feats.shape[3]),
    )
    sums = torch.einsum('rchw,rh,rw->rc', feats[indices.long()], rows, columns)
    return sums / ops.area(rois[:, 1:])[:, None]


@pytest.mark.parametrize('kernel', [ops.box_mean, gather_box_mean])
@given(boxes(-3, 10), st.integers(1, 9), st.integers(1, 9))
def test_box_mean_equals_its_definition(kernel, regions, height, width):
    feats, rois = random_tensor(3, 5, height, width), ops.convert_to_rois(regions.tensor_split(3))
    fast, plain = (
        compute_outputs_and_gradients(f, feats, rois) for f in (kernel, compute_dense_box_mean)
    )
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4))
def test_ragged_rows_are_padded_and_restored(counts):
    layout, rows = ops.RaggedLayout(counts, torch.device('cpu')), random_tensor(sum(counts), 2)
    padded = layout.pad(rows, 9)
    for image_rows, expected in zip(padded, rows.split(counts)):
        assert torch.equal(image_rows[: len(expected)], expected)
        assert (image_rows[len(expected) :] == 9).all()
    assert torch.equal(layout.unpad(padded), rows) and torch.equal(padded[layout.mask], rows)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.booleans()), min_size=1))
def test_maps_are_padded_and_flipped_within_their_own_size(images):
    grid_shapes, flags = [image[:2] for image in images], np.array([image[2] for image in images])
    maps = [random_tensor(3, *shape, seed=i) for i, shape in enumerate(grid_shapes)]
    batch = ops.pad_maps([x.flatten(1).T for x in maps], grid_shapes)
    expected = torch.zeros_like(batch)
    for target, x, flag in zip(expected, maps, flags):
        target[:, : x.shape[1], : x.shape[2]] = x.flip(2) if flag else x
    assert torch.equal(ops.flip_maps(batch, grid_shapes, flags), expected)


@given(boxes(high=20, max_count=12), st.floats(0.1, 1))
def test_localize_equals_filtered_detections(regions, ratio):
    postprocessor = ops.DetectionPostprocessor(vote_iou=0.5, containment_penalty=0.5)
    scores = random_tensor(len(regions), 1).sigmoid()
    detections = postprocessor.detect(regions[:, None], scores)
    expected = detections.select(slice(max((detections.scores > ratio * scores.max()).sum(), 1)))
    assert_close(postprocessor.localize(regions[:, None], scores, [0], ratio), expected)


def test_a_region_scores_as_its_best_overlapping_detection():
    regions = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    detections = ops.Instances(regions[:2], torch.tensor([1, 1]), torch.tensor([0.8, 0.2]))
    expected = torch.tensor([[0, 0.8], [0, 0.4], [0, 0]])
    assert_close(ops.score_by_overlap(regions, detections, 2), expected)


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@given(boxes(-4, 14, min_side=0.0), st.integers(1, 12), st.integers(1, 7), st.booleans())
def test_roi_max_pool_equals_torchvision(dtype, regions, height, size, with_ties):
    features = random_tensor(19, height, 11).to(dtype)
    features = features.relu() if with_ties else features

    def plain(features, regions, size):
        pooled = torchvision.ops.roi_pool(features[None].float(), [regions], (size, size))
        return pooled.flatten(2).transpose(1, 2)

    def pool(features, regions, size):
        return ops.max_pool_rois(features[None], ops.convert_to_rois([regions]), size)

    fast = compute_outputs_and_gradients(pool, features, regions, size)
    assert_close(
        fast, compute_outputs_and_gradients(plain, features, regions, size), atol=0, rtol=0
    )


def expand_classes(regions, scores):
    scores = torch.tensor(scores)
    return torch.tensor(regions, dtype=torch.float32)[:, None].expand(*scores.shape, 4), scores


def test_nms_is_per_class_and_keeps_the_last_column():
    regions, scores = expand_classes([[0, 0, 10, 10], [0, 0, 10, 9]], [[0.9, 0.1], [0.8, 0.7]])
    instances = ops.DetectionPostprocessor().detect(regions, scores)
    assert instances.labels.tolist() == [0, 1]
    assert instances.boxes.tolist() == [[0, 0, 10, 10], [0, 0, 10, 9]]


def test_voting_and_containment_penalty():
    regions, scores = expand_classes(
        [[0, 0, 10, 10], [0, 0, 10, 8], [1, 1, 3, 3]], [[0.8], [0.4], [0.6]]
    )
    postprocessor = ops.DetectionPostprocessor(vote_iou=0.6, containment_penalty=0.5)
    instances = postprocessor.detect(regions, scores)
    assert_close(instances.boxes[0], torch.tensor([0, 0, 10, (0.64 * 10 + 0.16 * 8) / 0.8]))
    assert_close(instances.scores, torch.tensor([0.8, 0.3]))
    assert_close(postprocessor.select_top_boxes(regions, scores).boxes, instances.boxes[:1])


def test_a_tag_is_localised_however_low_it_scores():
    regions, scores = expand_classes([[0, 0, 5, 5], [6, 6, 9, 9]], [[0.9, 0.0], [0.6, 0.0]])
    assert ops.DetectionPostprocessor().localize(regions, scores, [0, 1]).labels.tolist() == [0, 1]
    assert ops.DetectionPostprocessor().localize(regions, scores, [0, 1], 0.5).labels.tolist() == [
        0,
        0,
        1,
    ]
    assert len(ops.DetectionPostprocessor().localize(regions, scores, []).boxes) == 0
