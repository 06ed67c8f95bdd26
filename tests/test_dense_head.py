"""The dense head's point assignment, losses and predictions."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from mmdet.structures import DetDataSample
from strategies import boxes, random_tensor
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou
from toy import DEVICES

from mmllocnet.models import MLLocNetDenseHead
from mmllocnet.models.dense_heads.assignment import assign_points
from mmllocnet.models.dense_heads.dense_head import DenseOutput
from mmllocnet.ops import Instances, compute_giou

STRIDE, LOG_2 = 8, math.log(2)


def build_head(num_classes=2):
    torch.manual_seed(0)
    options = dict(feat_channels=8, depth=3, area_exponent=0.5, background_weight=3.0)
    return MLLocNetDenseHead(6, num_classes, [STRIDE], **options)


def make_instances(gt_boxes, labels, score=1.0):
    gt_boxes = torch.tensor(gt_boxes, dtype=torch.float32).reshape(-1, 4)
    labels = torch.tensor(labels, dtype=torch.long)
    return Instances(gt_boxes, labels, torch.full((len(labels),), score))


def make_sample(grid_shape, gt_boxes=(), labels=(), device='cpu'):
    sample = DetDataSample(metainfo=dict(img_shape=tuple(STRIDE * side for side in grid_shape)))
    sample.gt_instances = make_instances(gt_boxes, labels).to_instance_data().to(device)
    return sample


def make_constant_output(side, box, class_logits=(0.0, 0.0), quality_logit=0.0):
    """The same prediction at each of ``side`` by ``side`` points, which are 4 pixels apart."""
    values = class_logits, box, quality_logit, 1
    tensors = (torch.tensor(x, dtype=torch.float32) for x in values)
    return DenseOutput(*(x.expand(1, side, side, *x.shape) for x in tensors))


def compute_gaussian_weights(box, grid_shape):
    """A Gaussian with a quarter of the box's side as its deviation, truncated at the box."""
    weights = torch.zeros(grid_shape)
    x1, y1, x2, y2 = box
    for row, column in product(*map(range, grid_shape)):
        x = (column + 0.5 - (x1 + x2) / 2) / max(x2 - x1, 1.01)
        y = (row + 0.5 - (y1 + y2) / 2) / max(y2 - y1, 1.01)
        if max(abs(x), abs(y)) < 0.5:
            weights[row, column] = math.exp(-(x**2 + y**2) / (2 * 0.25**2))
    return weights.flatten()


@given(boxes(), boxes())
def test_giou_equals_torchvision_s(first, second):
    expected = generalized_box_iou(first, second)
    assert_close(compute_giou(first[:, None], second), expected, atol=1e-4, rtol=0)


def test_giou_of_empty_boxes_has_a_finite_gradient():
    empty_box = torch.full((4,), 5.0, requires_grad=True)
    compute_giou(empty_box, empty_box.detach()).backward()
    assert empty_box.grad.isfinite().all()


@given(boxes(high=6, max_count=4))
def test_a_point_is_assigned_to_the_box_with_the_highest_normalised_gaussian(gt_boxes):
    # Multiples of 0.25 are exact in float32, so both sides agree on a point at an edge.
    gt_boxes, labels = (4 * gt_boxes).round() / 4, torch.arange(len(gt_boxes)) % 2
    gaussians = torch.stack([compute_gaussian_weights(x, (12, 13)) for x in gt_boxes.tolist()])
    expected = gaussians / gaussians.sum(1, keepdim=True)

    assignment = assign_points(gt_boxes[None], labels[None], (12, 13), num_classes=3)
    assert_close(assignment.masses[0], gaussians.sum(1))
    assert_close(assignment.weights[0], expected.amax(0))
    assert_close(expected.gather(0, assignment.box_indices)[0], expected.amax(0))
    is_inside = torch.stack([(gaussians[labels == label] > 0).any(0) for label in range(3)], 1)
    assert torch.equal(assignment.is_inside[0], is_inside)


def test_a_box_between_the_points_takes_the_nearest_one_from_the_box_around_it():
    gt_boxes = torch.tensor([[[0, 0, 4, 4], [2.1, 1.1, 2.3, 1.3]]])
    assignment = assign_points(gt_boxes, torch.tensor([[0, 1]]), (4, 4), num_classes=2)
    assert assignment.box_indices.view(4, 4).nonzero().tolist() == [[1, 2]]
    assert assignment.weights.view(4, 4)[1, 2].item() == pytest.approx(1)


def test_the_losses_of_one_box_are_weighted_by_its_score():
    output = make_constant_output(4, [0, 0, 8, 32], (0.0, math.log(3)), math.log(4))
    losses = build_head().loss_by_output(output, [make_instances([[0, 0, 8, 8]], [1], score=0.5)])
    # The probabilities are 1/2 for class 0, 3/4 for class 1 and 4/5 for the GIoU, which is 1/4.
    background_loss = (16 * 1 / 2 * LOG_2 + 12 * 3 / 4 * math.log(4)) / 32
    expected = dict(
        loss_cls=0.5 * -math.log(3 / 4) + 3 * background_loss,
        loss_bbox=0.5 * 2 * (1 - 1 / 4),
        loss_quality=0.5 * -(1 / 4 * math.log(4 / 5) + 3 / 4 * math.log(1 / 5)),
    )
    assert {name: x.item() for name, x in losses.items()} == pytest.approx(expected, rel=1e-5)


def test_boxes_are_weighted_by_a_power_of_their_area():
    instances = make_instances([[0, 0, 8, 8], [32, 32, 96, 96]], [0, 1])
    losses = build_head().loss_by_output(make_constant_output(24, [0, 0, 8, 8]), [instances])
    # The areas are 1 and 64 cells, so the weights are 1 and 8. The first box is predicted exactly.
    giou = (8**2 + 64**2) / 96**2 - 1
    assert losses['loss_bbox'].item() == pytest.approx(2 * 8 / 9 * (1 - giou), rel=1e-5)
    masses = [compute_gaussian_weights(x.tolist(), (24, 24)).sum() for x in instances.boxes / 4]
    background_loss = (2 * 24**2 - 2**2 - 16**2) * LOG_2 / 2 / (masses[0] + 8 * masses[1]).item()
    assert losses['loss_cls'].item() == pytest.approx(LOG_2 + 3 * background_loss, rel=1e-5)


def test_an_image_without_instances_has_only_the_background_loss():
    output = make_constant_output(4, [0, 0, 8, 8])
    losses = build_head().loss_by_output(output, [make_instances([], [])])
    expected = dict(loss_cls=3 * (2 * 16 * LOG_2 / 2) / 32, loss_bbox=0, loss_quality=0)
    assert {name: x.item() for name, x in losses.items()} == pytest.approx(expected)


@torch.no_grad()
def test_padding_changes_no_prediction_and_no_loss():
    head, grid_shapes = build_head(), [(5, 7), (9, 4), (1, 1)]
    # The padding is random, and the odd sides do not divide at any level of the U-Net.
    maps = random_tensor(3, 6, 9, 7)
    samples = [make_sample(shape, [[1, 2, 7, 8]], [1]) for shape in grid_shapes]
    outputs = head.score_points([maps], samples)
    for index, ((height, width), sample) in enumerate(zip(grid_shapes, samples)):
        padded = maps[index, None]
        unpadded = padded[..., :height, :width]
        assert_close(outputs[index], head.score_points([unpadded], [sample])[0])
        assert_close(head.loss([padded], [sample]), head.loss([unpadded], [sample]))


@torch.no_grad()
def test_a_batch_s_box_losses_are_the_mean_over_its_instances():
    head, maps = build_head(), random_tensor(3, 6, 4, 4)
    gt_boxes = [[[0, 0, 8, 8], [16, 16, 24, 24]], [], [[8, 16, 16, 24]]]
    samples = [make_sample((4, 4), x, [0] * len(x)) for x in gt_boxes]
    first, _, last = (head.loss([x[None]], [sample]) for x, sample in zip(maps, samples))
    losses = head.loss([maps], samples)
    for name in ('loss_bbox', 'loss_quality'):
        assert_close(losses[name], (2 * first[name] + last[name]) / 3)


def test_a_head_with_one_class_fits_a_box_and_rescales_it():
    head, maps = build_head(num_classes=1), 0.1 * random_tensor(1, 6, 5, 6)
    maps[:, :3, 1:4, 2:4] += 2
    sample = make_sample((5, 6), [[16, 8, 32, 32]], [0])
    sample.set_metainfo(dict(scale_factor=(2.0, 4.0)))
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for _ in range(80):
        optimizer.zero_grad()
        sum(head.loss([maps], [sample]).values()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        for rescale, expected in ((False, [16, 8, 32, 32]), (True, [8, 2, 16, 8])):
            (detections,) = head.predict([maps], [sample], rescale)
            assert detections.bboxes[0].tolist() == pytest.approx(expected, rel=0.15)
            assert detections.scores[0] > 0.5


@pytest.mark.parametrize('device', DEVICES)
def test_autocast_leaves_boxes_and_losses_in_float32(device):
    head, maps = build_head().to(device), random_tensor(1, 6, 2, 300).to(device)
    # At this x, bfloat16 has steps of 16 pixels.
    samples = [make_sample((2, 300), [[2301, 1, 2330, 15]], [1], device)]
    expected_boxes, expected_losses = head([maps], samples).boxes, head.loss([maps], samples)
    with torch.autocast(device, torch.bfloat16):
        output, losses = head([maps], samples), head.loss([maps], samples)
    assert_close(output.boxes, expected_boxes, atol=0.5, rtol=0)
    assert_close(losses, expected_losses, atol=0, rtol=0.03)
    sum(losses.values()).backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in head.parameters())
