import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from strategies import boxes, random_tensor
from torch.testing import assert_close

from mmllocnet.models import InstanceHead, RegionSampler, WSDDNHead
from mmllocnet.models.instance_head import match_regions, weighted_log_loss
from mmllocnet.models.mil_heads.wsddn import image_log_loss, two_stream_scores
from mmllocnet.ops import Instances

MIL_HEADS = [
    name
    for name, head in MODELS.module_dict.items()
    if head.__module__.startswith('mmllocnet.models.mil_heads')
]


def test_two_stream_scores():
    over_classes, over_regions = torch.tensor([[1.0, 3], [1, 1]]), torch.tensor([[1.0, 1], [4, 1]])
    expected = torch.tensor([[1 / 4 * 1 / 5, 3 / 4 * 1 / 2], [1 / 2 * 4 / 5, 1 / 2 * 1 / 2]])
    assert_close(two_stream_scores(over_classes.log(), over_regions.log()), expected)


def test_image_log_loss():
    loss = image_log_loss(torch.tensor([[0.8, 0.3], [0.1, 0.5]]), torch.tensor([[1, 0], [0, 1]]))
    assert loss.item() == pytest.approx(-math.log(0.8 * 0.7 * 0.9 * 0.5) / 2, abs=1e-4)


def test_image_log_loss_is_finite_when_confidently_wrong():
    assert image_log_loss(torch.tensor([[1.0000001, 0]]), torch.tensor([[0, 1]])).isfinite()


def test_weighted_log_loss():
    p = torch.tensor([[0.5, 0.2, 0.3], [0.1, 0.1, 0.8]])
    loss = weighted_log_loss(
        p.log(), torch.tensor([0, 1]), torch.tensor([1.0, 0]), torch.tensor([0.9, 0.4])
    )
    assert loss.item() == pytest.approx(-(0.9 * math.log(0.5) + 0.4 * math.log(0.8)) / 2)


def test_regions_take_their_instance_s_score_and_far_ones_are_left_out():
    instances = Instances(torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([2]), torch.tensor([0.5]))
    regions = torch.tensor([[0.0, 0, 10, 6], [0, 0, 10, 2], [20, 20, 30, 30]])
    matches = match_regions([regions[:1], regions], [Instances.concat([]), instances], min_iou=0.1)
    assert_close(matches.overlaps, torch.tensor([0, 0.6, 0.2, 0]))
    assert matches.weights.tolist() == [1, 0.5, 0.5, 0]
    assert matches.labels[1:].tolist() == [2, 2, 2]


def test_the_softmax_over_regions_stays_within_an_image():
    head, features = WSDDNHead(8, 3), random_tensor(7, 8)
    regions = [torch.zeros(2, 4), torch.zeros(5, 4)]
    singly = [head.predict(x, [r]) for x, r in zip(features.split([2, 5]), regions)]
    assert_close(head.predict(features, regions), torch.cat(singly))


@pytest.mark.parametrize('name', MIL_HEADS)
@pytest.mark.parametrize('classes, tagged, count', [(1, 1, 9), (3, 0, 9), (3, 1, 1)])
@pytest.mark.parametrize('autocast', [False, True])
def test_every_head_survives_the_edge_cases(name, classes, tagged, count, autocast):
    head = MODELS.build(dict(type=name, in_channels=8, num_classes=classes))
    features = random_tensor(count, 8).requires_grad_()
    regions = [torch.tensor([[i, 0.0, i + 9, 9] for i in range(count)])]
    with torch.autocast('cpu', enabled=autocast):
        loss = sum(head.loss(features, regions, torch.full((1, classes), float(tagged))).values())
        output = head.predict(features, regions)
    scores = output[0] if isinstance(output, tuple) else output
    loss.backward()
    assert loss.dtype == scores.dtype == torch.float32
    assert scores.shape == (count, classes) and 0 <= scores.min() <= scores.max() <= 1
    assert features.grad.isfinite().all() and features.grad.abs().max() > 1e-5


@pytest.mark.parametrize('class_specific', [False, True])
def test_an_instance_head_learns_a_class_and_a_box(class_specific):
    torch.manual_seed(0)
    head = InstanceHead(3, 2, regression_weight=1, class_specific=class_specific)
    regions = [torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 3]]), torch.tensor([[0.0, 0, 5, 5]])]
    target = Instances(torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([1]), torch.ones(1))
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        sum(head.loss(torch.eye(3), regions, [target, Instances.concat([])]).values()).backward()
        optimizer.step()
    scores, boxes = head.predict(torch.eye(3), regions)
    assert scores[0, 1] > 0.8 and scores[1:].max() < 0.2
    assert_close(boxes[0, -1], target.boxes[0], atol=0.5, rtol=0)


@pytest.mark.parametrize('name', [*MIL_HEADS, 'InstanceHead'])
def test_a_head_s_init_cfg_is_applied(name):
    init_cfg = dict(type='Constant', layer='Linear', val=0.25)
    head = MODELS.build(dict(type=name, in_channels=8, num_classes=2, init_cfg=init_cfg))
    head.init_weights()
    assert all((x == 0.25).all() for key, x in head.named_parameters() if 'weight' in key)


def test_the_sampler_draws_by_overlap_and_adds_jittered_instances():
    torch.manual_seed(0)
    instance = torch.tensor([[20.0, 20, 70, 70]])
    proposals = torch.tensor([[20.0, 20, 70, 60], [80, 80, 90, 90]])
    sampler, count = RegionSampler(1, 1, min_weight=0.1, jitter=0.1), 4000
    regions = sampler([proposals] * count, [instance] * count, [(100, 100)] * count)
    is_near = (regions[:, 0] == proposals[0]).all(1)
    assert is_near.float().mean() == pytest.approx((0.8 + 0.1) / (0.8 + 2 * 0.1), abs=0.02)
    assert_close(regions[:, 1].mean(0), instance[0], atol=0.3, rtol=0)
    assert_close(regions[:, 1].std(0), torch.full((4,), 5.0), atol=0.3, rtol=0)


@given(st.lists(boxes(max_count=9), min_size=1, max_size=3))
def test_without_instances_the_sampler_repeats_no_proposal_before_all_are_drawn(proposals):
    proposals = [x.unique(dim=0) for x in proposals]
    empty = [torch.zeros(0, 4)] * len(proposals)
    for regions, own in zip(
        RegionSampler(4, 2)(proposals, empty, [(200, 200)] * len(empty)), proposals
    ):
        assert len(regions) == 6 and len(regions.unique(dim=0)) == min(len(own), 6)
        assert (regions[:, None] == own).all(2).any(1).all()
