"""OICR, PCL and MIST against labels, weights and losses derived from the published rules.

The regions are 10 x 10 squares in a row, so two at a distance d have IoU (10 - d) / (10 + d):
0.82, 0.67, 0.54, 0.43, 0.33, 0.25, 0.18, 0.11 and 0.05 for d = 1 to 9.
"""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine.config import Config
from torch.testing import assert_close
from toy import REPO, make_toy_config

from mmllocnet import train
from mmllocnet.mining import ClusterSelector, DiverseSelector, TopSelector
from mmllocnet.mining.selectors import find_top_cluster, select_instances
from mmllocnet.models import WSDDNHead
from mmllocnet.models.instance_head import weighted_log_loss
from mmllocnet.ops import Instances


def make_squares(lefts):
    return torch.tensor([[x, 0.0, x + 10, 10] for x in lefts])


def select_squares(selector, lefts, *class_scores):
    """The label, left edge and weight of each instance, with every class as a tag."""
    scores = torch.tensor(class_scores).T
    boxes, labels, weights = select_instances(
        selector, make_squares(lefts), scores, range(len(class_scores))
    )
    return list(zip(labels.tolist(), boxes[:, 0].tolist(), [round(x, 6) for x in weights.tolist()]))


def load_head_config(name):
    return Config.fromfile(REPO / f'configs/_base_/heads/{name}.py').head


def test_oicr_selects_the_first_top_region_that_no_earlier_tag_has():
    scores = [0.1, 0.7, 0.7, 0.2], [0.3, 0.9, 0.1, 0.3], [0.8, 0.9, 0.1, 0.2]
    expected = [(0, 20, 0.7), (1, 0, 0.3), (2, 60, 0.2)]
    assert select_squares(TopSelector(), [0, 20, 40, 60], *scores) == expected


@pytest.mark.parametrize('selector', [TopSelector(), ClusterSelector(), DiverseSelector()])
def test_a_tag_gets_no_instance_once_every_region_is_selected(selector):
    assert select_squares(selector, [0], [0.2], [0.9]) == [(0, 0, 0.2)]


@given(st.lists(st.integers(0, 30), min_size=3, max_size=7).filter(lambda x: len(set(x)) > 2))
def test_the_top_cluster_belongs_to_an_optimal_three_means_clustering(integers):
    values = np.array(integers) / 32
    assignments = np.array(list(itertools.product(range(3), repeat=len(values))))
    members = assignments[:, None] == np.arange(3)[:, None]
    members = members[members.any(2).all(1)]
    means = (members * values).sum(2) / members.sum(2)
    costs = (members * (values - means[..., None]) ** 2).sum((1, 2))
    top_clusters = members[np.arange(len(members)), means.argmax(1)][costs < costs.min() + 1e-12]
    expected = [np.flatnonzero(x).tolist() for x in top_clusters]
    assert find_top_cluster(torch.tensor(values).float()).tolist() in expected


@pytest.mark.parametrize('scores, expected', [([0.2] * 3, [0, 1, 2]), ([0.3, 0.1, 0.3], [0, 2])])
def test_with_under_three_distinct_scores_the_top_cluster_is_the_maximum(scores, expected):
    assert find_top_cluster(torch.tensor(scores)).tolist() == expected


@pytest.mark.parametrize(
    'isolated_count, expected', [(5, [(0, 3, 0.9)]), (6, [(0, 3, 0.9), (0, 200, 0.8)])]
)
def test_pcl_stops_once_five_candidates_or_fewer_remain(isolated_count, expected):
    # 3 has two neighbours, of which 0 has the highest score. The last two are no candidates.
    lefts = [0, 3, 6, *range(100, 100 + 20 * isolated_count, 20), 500, 520]
    scores = [0.9, 0.85, 0.85, *[0.8] * isolated_count, 0.4, 0.0]
    assert select_squares(ClusterSelector(), lefts, scores) == expected


def test_pcl_keeps_five_centres_and_breaks_ties_towards_the_last():
    # All degrees are 1, so the centres are 220, 200, ..., 100, until five vertices remain.
    lefts, scores = [*range(0, 240, 20), 500, 520], [*[0.8] * 11, 0.85, 0.4, 0.0]
    expected = [(0, 220, 0.85), (0, 100, 0.8), (0, 120, 0.8), (0, 140, 0.8), (0, 160, 0.8)]
    assert select_squares(ClusterSelector(), lefts, scores) == expected


def test_pcl_removes_only_the_centres_before_the_next_tag():
    scores = [0.9, 0.8, 0.85, 0.4, 0.0]
    # Without 3, the regions 0 and 6 are not neighbours.
    expected = [(0, 3, 0.9), (1, 6, 0.85)]
    assert select_squares(ClusterSelector(), [0, 3, 6, 50, 80], scores, scores) == expected


def test_mist_drops_a_region_for_overlapping_one_that_was_itself_dropped():
    lefts, scores = [0, 5, 10, 50, 80], [0.9, 0.8, 0.7, 0.6, 0.5]
    expected = [(0, 0, 0.9), (0, 50, 0.6)]
    assert select_squares(DiverseSelector(top_ratio=0.8), lefts, scores) == expected


def test_mist_ranks_all_regions_for_each_tag_and_gives_a_shared_one_to_the_first():
    # 15% of 20 regions are 3 candidates. For the second tag, 0 still suppresses 2.
    lefts = [0, 2, *range(20, 380, 20)]
    scores = [0.5] * 20, [0.9, 0.8, 0.1, 0.1, 0.7, 0.7, *[0.1] * 14]
    expected = [(0, 0, 0.5), (0, 20, 0.5), (1, 60, 0.7)]
    assert select_squares(DiverseSelector(), lefts, *scores) == expected


# One image with tags 0 and 1 of three classes. Each table has a row for each region.
REGIONS, TAGS = make_squares([0, 2, 6, 30, 33, 60]), torch.tensor([[1.0, 1, 0]])
CLASS_PROBABILITIES = [[0.5, 0.4, 0.1]] * 6
REGION_PROBABILITIES = [
    [0.5, 0.4, 0.1],
    [0.2, 0.05, 0.1],
    [0.2, 0.05, 0.1],
    [0.04, 0.35, 0.1],
    [0.03, 0.1, 0.1],
    [0.03, 0.05, 0.5],
]
# The image scores are 0.5, 0.4 and 0.1.
IMAGE_LOSS = -math.log(0.5 * 0.4 * 0.9)
# The background is last. All three refiners predict this.
REFINER_PROBABILITIES = [
    [0.3, 0.1, 0.1, 0.5],
    [0.7, 0.1, 0.1, 0.1],
    [0.1, 0.1, 0.1, 0.7],
    [0.1, 0.2, 0.1, 0.6],
    [0.1, 0.6, 0.1, 0.2],
    [0.05, 0.05, 0.1, 0.8],
]


def set_probabilities(layer, probabilities):
    """Make the softmax of ``layer`` give ``probabilities`` for one-hot features."""
    layer.weight.data = torch.tensor(probabilities).log().T
    layer.bias.data.zero_()


def build_head(name):
    head = MODELS.build(dict(load_head_config(name), in_channels=6, num_classes=3))
    set_probabilities(head.wsddn.fc8c, CLASS_PROBABILITIES)
    set_probabilities(head.wsddn.fc8r, REGION_PROBABILITIES)
    for refiner in head.refiners:
        set_probabilities(refiner.classifier, REFINER_PROBABILITIES)
        if refiner.regressor is not None:
            refiner.regressor.weight.data.zero_()
    return head


def compute_losses(head):
    return {key: x.item() for key, x in head.loss(torch.eye(6), [REGIONS], TAGS).items()}


def compute_mean_log_loss(*weights_and_probabilities):
    return -sum(weight * math.log(p) for weight, p in weights_and_probabilities) / 6


def assert_losses(name, first, later, **box_losses):
    expected = dict(loss_cls_1=3 * first, loss_cls_2=later, loss_cls_3=later, **box_losses)
    expected['loss_tags'] = IMAGE_LOSS / 3
    assert compute_losses(build_head(name)) == pytest.approx(expected, abs=1e-5)


def test_wsddn_alone_sums_its_loss_over_classes():
    head = WSDDNHead(6, 3)
    set_probabilities(head.fc8c, CLASS_PROBABILITIES)
    set_probabilities(head.fc8r, REGION_PROBABILITIES)
    assert compute_losses(head) == pytest.approx(dict(loss_tags=IMAGE_LOSS), abs=1e-5)


def test_oicr_losses():
    # Tag 0 selects 0 (0.25). Tag 1 cannot, and selects 30 (0.14). 6 is background; 60 is ignored.
    first = compute_mean_log_loss((0.25, 0.3), (0.25, 0.7), (0.25, 0.7), (0.14, 0.2), (0.14, 0.6))
    # The refiners select 2 (0.7) and 33 (0.6).
    later = compute_mean_log_loss((0.7, 0.3), (0.7, 0.7), (0.7, 0.7), (0.6, 0.2), (0.6, 0.6))
    assert_losses('oicr', first, later)


def test_pcl_losses():
    # The centres are OICR's instances. The clusters {0, 2} and {30, 33} have means 0.5 and 0.4.
    first = compute_mean_log_loss((2 * 0.25, 0.5), (0.25, 0.7), (2 * 0.14, 0.4))
    later = compute_mean_log_loss((2 * 0.7, 0.5), (0.7, 0.7), (2 * 0.6, 0.4))
    assert_losses('pcl', first, later)


def test_mist_losses():
    # Both tags select 0, which goes to tag 0 (0.25). No region is ignored.
    first = compute_mean_log_loss(*((0.25, p) for p in (0.3, 0.7, 0.7, 0.6, 0.2, 0.8)))
    # 60 overlaps neither 2 (0.7) nor 33 (0.6), and has the first one's weight.
    later = compute_mean_log_loss(*((0.7, p) for p in (0.3, 0.7, 0.7, 0.8)), (0.6, 0.2), (0.6, 0.6))
    # A shift of d pixels has the target 10 * d / 10, and so the smooth L1 loss d - 0.5.
    first_box, later_box = 0.25 * 1.5 / 6, (0.7 * 1.5 + 0.6 * 2.5) / 6
    box_losses = dict(loss_box_1=3 * first_box, loss_box_2=later_box, loss_box_3=later_box)
    assert_losses('mist', first, later, **box_losses)


def test_mist_regresses_fast_r_cnn_deltas_for_the_instance_s_class():
    refiner = build_head('mist').refiners[0]
    # The second region has no area, and must not make the loss NaN.
    regions, features = [torch.tensor([[0.0, 0, 20, 10], [5, 5, 5, 5]])], torch.eye(6)[:2]
    target = Instances(torch.tensor([[0.0, 0, 22, 14]]), torch.tensor([1]), torch.tensor([0.5]))
    deltas = [10 * 1 / 20, 10 * 2 / 10, 5 * math.log(1.1), 5 * math.log(1.4)]
    error = deltas[0] ** 2 / 2 + (deltas[1] - 0.5) + deltas[2] ** 2 / 2 + (deltas[3] - 0.5)
    loss = refiner.loss(features, regions, [target])['loss_box']
    assert loss.item() == pytest.approx(0.5 * error / 2)

    refiner.regressor.bias.data[4:8] = torch.tensor(deltas)
    assert refiner.loss(features, regions, [target])['loss_box'].item() == pytest.approx(
        0, abs=1e-6
    )
    expected = torch.stack([regions[0][0], target.boxes[0], regions[0][0]])
    assert_close(refiner.predict(features, regions)[1][0], expected)


@pytest.mark.parametrize('name', ['oicr', 'pcl', 'mist'])
def test_a_batch_s_losses_are_the_mean_of_its_images_losses(name):
    head, features = build_head(name), [torch.eye(6), torch.eye(6)[:2]]
    regions, tags = [REGIONS, REGIONS[:2]], torch.tensor([[1.0, 1, 0], [0, 1, 0]])
    first, second = (head.loss(x, [r], t[None]) for x, r, t in zip(features, regions, tags))
    expected = {key: (first[key] + second[key]) / 2 for key in first}
    assert_close(head.loss(torch.cat(features), regions, tags), expected)


def test_the_cluster_loss_averages_probabilities_within_a_cluster():
    p = torch.tensor([[0.8, 0.2], [0.2, 0.8], [0.1, 0.9], [0.3, 0.7]])
    foreground, clusters = torch.tensor([1.0, 1, 0, 1]), torch.tensor([0, 0, 0, 7])
    loss = weighted_log_loss(p.log(), torch.zeros(4).long(), foreground, torch.ones(4), clusters)
    assert loss.item() == pytest.approx(-math.log(0.5 * 0.5 * 0.9 * 0.3) / 4)


@pytest.mark.parametrize('name', ['oicr', 'pcl', 'mist'])
def test_each_head_trains_through_both_phases(squares_dataset, tmp_path, name):
    cfg = make_toy_config(squares_dataset, tmp_path)
    cfg.model.head = load_head_config(name)
    assert train(cfg)['stages']['round 2']['CorLoc'] > 60
