import numpy as np
import pytest
import torch
from hypothesis import given
from strategies import boxes, random_tensor
from torch.testing import assert_close

from mmllocnet.mining import (
    AffinityMiner,
    Consensus,
    HeatmapMiner,
    InstanceGrouper,
    compute_view_agreement,
    object_heatmap,
)
from mmllocnet.ops import DetectionPostprocessor, ScoredRegions, clip_boxes, make_resize_homography


def make_scored_regions(regions, scores, shape=(20, 40), feats=()):
    scores = torch.as_tensor(scores)
    regions = torch.as_tensor(regions, dtype=torch.float32)[None, :, None]
    homography = make_resize_homography(shape, feats[-1].shape[1:] if feats else shape)
    return ScoredRegions(regions.expand(len(scores), -1, 1, 4), scores, shape, feats, homography)


@given(boxes(high=15, min_side=1))
def test_the_heatmap_is_the_normalised_sum_of_votes(regions):
    regions = clip_boxes(regions.floor(), (20, 30))
    scores = random_tensor(len(regions)).abs()
    expected = torch.zeros(20, 30)
    for (x1, y1, x2, y2), score in zip(regions.int().tolist(), scores):
        expected[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)] += score
    assert_close(object_heatmap(regions, scores, (20, 30)), expected / expected.max())


def test_the_instance_is_the_largest_component_and_not_the_top_region():
    regions = [[0, 0, 4, 4], [10, 2, 22, 12], [18, 2, 30, 18], [0, 0, 40, 20]]
    instances = HeatmapMiner()(make_scored_regions(regions, [[[0.3], [0.2], [0.2], [0.05]]]), [0])
    assert instances.boxes.tolist() == [[10, 2, 30, 18]]
    assert instances.scores.item() == pytest.approx(0.75)


@pytest.mark.parametrize('miner', [HeatmapMiner(), AffinityMiner(denoise=False)])
def test_a_blank_image_with_no_scores_still_gives_a_box(miner):
    image = make_scored_regions([[0, 0, 40, 20]], [[[0.0]]], feats=[torch.ones(3, 2, 4)])
    assert miner(image, [0]).boxes.tolist() == [[0, 0, 40, 20]]
    assert len(miner(image, []).boxes) == 0


def test_affinity_grows_a_seed_into_every_object_like_it():
    features = torch.zeros(2, 10, 20)
    features[1] = 1
    features[:, 1:7, 2:8] = features[:, 4:8, 12:16] = torch.tensor([1.0, 0])[:, None, None]
    image = make_scored_regions([[6, 4, 8, 6], [0, 16, 4, 20]], [[[0.9], [0.0]]], feats=[features])
    instances = AffinityMiner(denoise=False, halo=0)(image, [0])
    assert instances.boxes.tolist() == [[4, 2, 16, 14], [24, 8, 32, 16]]
    assert AffinityMiner(denoise=False, halo=0.5)(image, [0]).boxes[0].tolist() == [5, 3, 15, 13]


def test_diffusion_spreads_a_part_s_value_to_what_resembles_it():
    # A head of 2 tokens, a body of 6 that is like it, and a background that is not.
    looks = torch.tensor([[1.0, 0.2, 0]] * 2 + [[1.0, -0.2, 0]] * 6 + [[0.0, 0, 1]] * 4)
    image = make_scored_regions([[0, 0, 40, 20]], [[[1.0]]], feats=[looks.T[:, None]])

    def compute_mined_fraction(**options):
        miner = AffinityMiner(halo=0, **options)
        miner._classifier = lambda tokens, tags: (tokens[:, 1] > 0).float()[None]
        return miner(image, [0]).boxes[0, 2].item() / 40

    assert compute_mined_fraction(diffusion_steps=1, temperature=0.07) == pytest.approx(2 / 12)
    assert compute_mined_fraction() == pytest.approx(8 / 12)


class ListSample(list):
    def map(self, function):
        return (function(*image) for image in self)

    def map_features(self, function):
        return (function(scored.feats, tags) for scored, tags in self)


@pytest.mark.parametrize('recentre', [False, True])
def test_a_fitted_miner_corrects_an_image_whose_seed_is_on_the_background(recentre):
    def make_image(tag, seed, seed_box):
        feats = 0.1 * random_tensor(8, 10, 20, seed=seed)
        feats[7] += 1
        feats[7, 2:8, 3:9] -= 1
        feats[tag, 2:8, 3:9] += 4
        return make_scored_regions([seed_box], [[[0.9, 0.9]]], feats=[feats]), [tag]

    torch.manual_seed(0)
    misseeded = make_image(1, 99, [30, 2, 34, 6])
    images = ListSample(make_image(seed % 2, seed, [8, 6, 12, 10]) for seed in range(12))
    miner = AffinityMiner(halo=0, recentre=recentre)
    miner.fit(ListSample([*images, misseeded]))
    assert AffinityMiner(denoise=False, halo=0)(*misseeded).boxes.tolist() == [[0, 0, 40, 20]]
    for image in (images[0], misseeded):
        assert miner(*image).boxes.tolist() == [[6, 4, 18, 16]]


def test_mined_boxes_follow_the_homography_of_a_flipped_input():
    feats = torch.zeros(2, 10, 20)
    feats[1] = 1
    feats[:, 1:7, 2:8] = torch.tensor([1.0, 0])[:, None, None]
    image = make_scored_regions([[6, 4, 8, 6]], [[[0.9]]], feats=[feats.flip(2)])
    flip = np.array([[-1, 0, 20], [0, 1, 0], [0, 0, 1]])
    image = image._replace(homography=flip @ image.homography)
    assert AffinityMiner(denoise=False, halo=0)(image, [0]).boxes.tolist() == [[4, 2, 16, 14]]


def test_the_grouper_splits_touching_objects_and_joins_the_pieces_of_one():
    def cells(x1, x2):
        return np.argwhere(np.ones((6, x2 - x1))) + [0, x1]

    def features(identities, seed):
        tokens = random_tensor(8, 6, 20, seed=seed)
        tokens[3] += torch.tensor(identities).repeat_interleave(5)
        return [tokens]

    grouper = InstanceGrouper(layer=0, dims=1)
    for seed in range(40):
        grouper.collect(features([0.0, 0, 9, 9], seed), [cells(0, 8), cells(12, 20)])
    grouper.fit()

    def spans(identities, parts):
        return sorted(
            (x[:, 1].min(), x[:, 1].max() + 1) for x in grouper(features(identities, 99), parts)
        )

    assert spans([0.0, 0, 12, 12], [cells(0, 20)]) == [(0, 10), (10, 20)]
    assert spans([0.0, 0, 0, 0], [cells(0, 20)]) == [(0, 20)]
    assert spans([0.0, 0, 0, 0], [cells(0, 8), cells(12, 20)]) == [(0, 20)]


REGIONS = [[0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 10, 5]]
VIEWS = [[[0.9], [0.1], [0.0]], [[0.2], [0.6], [0.0]], [[0.0], [0.4], [0.5]]]


def test_a_view_is_supervised_by_the_mean_of_the_other_two():
    by_scores = Consensus('scores')(
        make_scored_regions(REGIONS, VIEWS), [0], DetectionPostprocessor()
    )
    assert by_scores[0].boxes.tolist() == [REGIONS[1]]
    assert by_scores[0].scores.item() == pytest.approx(0.5)
    by_boxes = Consensus('boxes')(
        make_scored_regions(REGIONS, VIEWS), [0], DetectionPostprocessor()
    )
    assert by_boxes[0].boxes.tolist() == [[10, 0, 20, 7.5]]
    by_itself = Consensus(teachers='self')(
        make_scored_regions(REGIONS, VIEWS), [0], DetectionPostprocessor()
    )
    assert [x.boxes[0].tolist() for x in by_itself] == REGIONS


@pytest.mark.parametrize('average', ['scores', 'boxes'])
@pytest.mark.parametrize('view', range(3))
def test_a_view_s_output_does_not_affect_its_own_targets(average, view):
    before = make_scored_regions(REGIONS, VIEWS)
    after = before._replace(boxes=before.boxes.clone(), scores=before.scores.clone())
    after.scores[view], after.boxes[view] = 1 - after.scores[view], after.boxes[view] + 1
    first, second = (
        Consensus(average)(x, [0], DetectionPostprocessor(vote_iou=0.5)) for x in (before, after)
    )
    assert_close(first[view], second[view])
    assert not torch.equal(first[view - 1].boxes, second[view - 1].boxes)


@pytest.mark.parametrize('penalty, expected_count', [(None, 2), (1.0, 1)])
def test_a_part_is_no_pseudo_label_with_full_containment_penalty(penalty, expected_count):
    scored = make_scored_regions([[0, 0, 20, 20], [2, 2, 8, 8]], [[[0.9], [0.8]]])
    consensus = Consensus(score_ratio=0.3, containment_penalty=penalty)
    (instances,) = consensus(scored, [0], DetectionPostprocessor(containment_penalty=0.5))
    assert len(instances.boxes) == expected_count


def test_agreement_is_the_mean_iou_over_pairs_of_views():
    assert compute_view_agreement(make_scored_regions(REGIONS, VIEWS), [0]).item() == pytest.approx(
        (0 + 0.5 + 0) / 3
    )
