"""Proposal scores, from the generator to the region features that they scale."""

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.dataset import Compose, pseudo_collate
from strategies import random_tensor
from torch.testing import assert_close
from toy import paint

from mmllocnet import InputError
from mmllocnet.acceleration import accelerate_model
from mmllocnet.datasets import GenerateProposals, LoadUprightImage, PackTagInputs
from mmllocnet.datasets.feature_cache import LoadCachedFeatures
from mmllocnet.models import RegionEncoder
from mmllocnet.ops import iou

BOX = [30, 20, 90, 70]
IMAGE = np.array(paint([BOX], ['red']))


def make_steps(generator='EdgeBoxes'):
    return [LoadUprightImage(), GenerateProposals(dict(type=generator, max_boxes=20), 128)]


def build_model(**options):
    encoder = dict(
        type='RegionEncoder',
        roi_extractor=dict(type='BoxMeanPooler'),
        fc_channels=[],
        proposal_score_gain=10,
    )
    config = dict(backbone=dict(type='ColourBackbone'), head=dict(type='WSDDNHead'), **options)
    return MODELS.build(dict(config, type='MLLocNet', encoder=encoder, num_classes=2))


def load_item(steps, **info):
    return Compose([*steps, PackTagInputs()])(dict(info, tags=[0], num_classes=2))


def test_edge_boxes_scores_are_in_descending_order_and_the_whole_image_scores_zero():
    proposals = load_item(make_steps(), img=IMAGE)['data_samples'].proposals
    assert proposals.scores.tolist() == sorted(proposals.scores.tolist(), reverse=True)
    assert proposals.scores[0] > 0.01 and proposals.scores[-1] == 0
    assert iou(proposals.bboxes[:1], torch.tensor([BOX]).float()) > 0.7


@pytest.mark.parametrize('accelerated', [False, True])
def test_scores_scale_the_pooled_features_before_the_first_layer(accelerated):
    encoder = RegionEncoder([128], [1], dict(type='RoIMaxPooler', size=2), [5], 0, False, 0, 10)
    views = [random_tensor(1, 128, 6, 6).requires_grad_()]
    rois = torch.tensor([[0.0, 0, 0, 6, 6], [0, 0, 0, 6, 6], [0, 0, 0, 6, 6], [0, 1, 2, 5, 6]])
    factors = torch.tensor([[1.0], [2], [6], [3.5]])
    expected = encoder.fcs[0](encoder.pool(views, rois) * factors).relu()
    if accelerated:
        accelerate_model(encoder, 'fp32')
    actual = encoder(views, rois, torch.tensor([0, 0.1, 0.5, 0.25]))
    assert_close(actual, expected)
    leaves = [*views, *encoder.fcs.parameters()]
    assert_close(*(torch.autograd.grad(x.sum(), leaves) for x in (actual, expected)))


@pytest.mark.parametrize('mode', ['loss', 'predict'])
@pytest.mark.parametrize('x_offset', [0, -50], ids=['whole', 'cropped'])
def test_each_region_is_scaled_by_its_own_score(mode, x_offset):
    model = build_model(region_dropout=dict(type='RegionDropout', keep_ratio=0.7))
    boxes = torch.tensor([[0.0, y, 20 * (y % 5 + 1), 90] for y in range(10)])
    items = [
        load_item([LoadUprightImage()], img=IMAGE, proposals=x, proposal_scores=x[:, 1] / 16)
        for x in (boxes, boxes.flip(0)[:7])
    ]
    for item in items:
        item['data_samples'].homography_matrix[0, 2] = x_offset
    calls = []
    model.mil_branch.encoder.register_forward_hook(lambda _, *call: calls.append(call))
    model.train(mode == 'loss')(**model.data_preprocessor(pseudo_collate(items)), mode=mode)
    (((views, rois, _), features),) = calls
    factors = 1 + 10 * rois[:, 2:3] / 16
    assert_close(features, model.mil_branch.encoder.pool(views, rois) * factors)


@pytest.mark.parametrize('resident', [False, True])
def test_cached_features_keep_the_scores(tmp_path, resident):
    info, model = dict(img_path=str(tmp_path / 'a.png')), build_model().eval()
    paint([BOX], ['red']).save(info['img_path'])
    loader = LoadCachedFeatures(make_steps(), f'scores {resident}')

    def extract_features():
        batch = model.data_preprocessor(pseudo_collate([load_item([loader], **info)]))
        return batch['data_samples'][0], model.feature_extractor(*batch.values()).images[0]

    uncached_sample, features = extract_features()
    if resident:
        loader.keep_resident(info, IMAGE.shape[:2], features, torch.device('cpu'))
    else:
        loader.store(info, IMAGE.shape[:2], features)
    cached_sample, features = extract_features()
    assert 'features' in cached_sample
    assert_close(features.proposal_scores, uncached_sample.proposals.scores)


def test_a_gain_without_scores_is_refused():
    item = load_item(make_steps('SelectiveSearch'), img=IMAGE)
    with pytest.raises(InputError, match='proposal_score_gain=10 needs a score for each proposal'):
        build_model().eval().test_step(pseudo_collate([item]))
