from inspect import signature

import pytest
import timm
import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from safetensors.torch import save_file
from strategies import random_tensor
from torch.testing import assert_close
from toy import make_toy_config

from mmllocnet import models
from mmllocnet.apis.config import build_runner, set_classes
from mmllocnet.models.feature_extractor import probe_network
from mmllocnet.models.view_extractor import ViewExtractor

TINY_VIT = dict(
    model_name='vit_tiny_patch16_224', out_indices=[0, 1], depth=2, dynamic_img_size=True
)


def test_region_dropout_keeps_each_proposal_with_its_fields_half_of_the_time():
    torch.manual_seed(0)
    dropout, values = models.RegionDropout(0.5), torch.arange(10.0)
    proposals = InstanceData(bboxes=values[:, None].repeat(1, 4), scores=values)
    *subsets, single = dropout([proposals] * 4000 + [proposals[7:8]])
    scores = torch.stack([subset.scores for subset in subsets])
    assert scores.shape == (4000, 5) and scores.sort().values.diff().all()
    assert_close(
        scores.long().flatten().bincount() / 4000, torch.full((10,), 0.5), atol=0.03, rtol=0
    )
    assert torch.equal(subsets[0].bboxes[:, 0], scores[0]) and single.scores.tolist() == [7]
    assert dropout.eval()([proposals])[0] is proposals


@pytest.mark.parametrize('kernel_size', [1, 3])
def test_a_view_is_its_own_block_over_its_pooled_and_normalised_taps(kernel_size):
    neck = models.ViewAdaptationNeck([4, 6], 5, views=[[0, 1], [1]], kernel_size=kernel_size)
    fine, coarse = 9 * random_tensor(1, 4, 8, 8), random_tensor(1, 6, 4, 4)
    pooled = torch.nn.functional.avg_pool2d(fine, 2)
    pooled = pooled * (coarse.square().mean() / pooled.square().mean()).sqrt()
    expected = neck.blocks[0](torch.cat([pooled, coarse], 1)).relu(), neck.blocks[1](coarse).relu()
    assert_close(neck([fine, coarse]), expected)


@pytest.mark.parametrize('strides', [[2, 2], [2, 4]])
def test_fusion_concatenates_weighted_views(strides):
    encoder = models.RegionEncoder([1, 2], strides, dict(type='BoxMeanPooler'), [])
    encoder.log_alpha.data = torch.tensor([2.0, 3.0]).log()
    views = [torch.full((1, 1, 4, 4), 5.0), torch.full((1, 2, 4, 4), 7.0)]
    fused = encoder.pool(views, torch.tensor([[0.0, 0, 0, 8, 8]]))
    assert_close(fused, torch.tensor([[10.0, 21, 21]]))


def test_the_multi_view_vgg_starts_out_as_the_pretrained_one(monkeypatch):
    plain = timm.create_model('vgg16').eval()
    images = random_tensor(1, 3, 224, 224)
    with torch.no_grad():
        expected = plain.forward_head(plain.forward_features(images), pre_logits=True)
    monkeypatch.setattr(models.backbones, 'create_timm_model', lambda *_, **__: (plain, None))
    model = models.MLLocNet(
        backbone=dict(type='VGGBackbone'),
        neck=dict(
            type='ViewAdaptationNeck',
            views=[[0, 2], [1, 2], [2]],
            out_channels=[160, 160, 192],
            identity_init=True,
        ),
        encoder=dict(
            type='RegionEncoder',
            roi_extractor=dict(type='RoIMaxPooler'),
            fc_channels=[4096, 4096],
            pretrained=True,
        ),
        head=dict(type='WSDDNHead'),
        num_classes=2,
    )
    with torch.no_grad():
        rois = torch.tensor([[0.0, 0, 0, 224, 224]])
        encoded = model.mil_branch.encoder(model.extract_feat(images), rois)
        assert_close(encoded, expected, atol=1e-4, rtol=1e-3)


@pytest.fixture
def vit_weights(tmp_path):
    state = timm.create_model(TINY_VIT['model_name'], depth=2).state_dict()
    save_file(state, tmp_path / 'vit.safetensors')
    return str(tmp_path / 'vit.safetensors'), state


def test_pretrained_weights_are_still_there_after_training_starts(
    squares_dataset, tmp_path, vit_weights
):
    path, state = vit_weights
    backbone = dict(_delete_=True, type='TimmBackbone', **TINY_VIT, pretrained=path, frozen=True)
    cfg = make_toy_config(
        squares_dataset,
        tmp_path,
        model__backbone=backbone,
        model__proposal_generator__layers=[1],
        model__neck__views=[[0], [1]],
        train_cfg__phase_one_epochs=1,
        train_cfg__round_epochs=[],
    )
    set_classes(cfg, ['blue', 'green', 'red'])
    trained_run = build_runner(cfg).train().backbone.net.state_dict()
    assert len(trained_run) > 20
    assert_close(dict(trained_run), {name: state[name] for name in trained_run}, atol=0, rtol=0)


def test_a_resnet_keeps_its_batch_statistics_and_tells_its_strides():
    model = models.MLLocNet(
        backbone=dict(
            type='TimmBackbone', model_name='resnet18', out_indices=[2, 3], pretrained=False
        ),
        neck=dict(type='ViewAdaptationNeck', out_channels=4),
        encoder=dict(
            type='RegionEncoder', roi_extractor=dict(type='RoIMaxPooler'), fc_channels=[4]
        ),
        head=dict(type='WSDDNHead'),
        num_classes=2,
    )
    assert model.view_extractor.strides == [8, 16]
    assert not model.train().backbone.net.bn1.training


@pytest.mark.parametrize(
    'backbone, expected',
    [
        (
            dict(type='CSPDarknet', arch='P6', widen_factor=0.125, out_indices=(3, 4, 5)),
            [16, 32, 64],
        ),
        (dict(type='ResNet', depth=18, base_channels=4, out_indices=(0, 3)), [4, 32]),
    ],
)
def test_strides_are_found_by_running_the_backbone(backbone, expected):
    assert (
        ViewExtractor(
            MODELS.build(backbone), [dict(type='ViewAdaptationNeck', out_channels=2)]
        ).strides
        == expected
    )


def test_unpadded_convolutions_do_not_change_the_stride():
    assert probe_network(lambda x: [torch.nn.functional.avg_pool2d(x, 24, 8)]) == ([3], [8])


def test_every_registered_module_takes_init_cfg():
    for name, module in MODELS.module_dict.items():
        if module.__module__.startswith('mmllocnet') and not name.endswith(
            ('Preprocessor', 'TTAModel')
        ):
            parameters = {x for base in module.mro() for x in signature(base.__init__).parameters}
            assert issubclass(module, BaseModule) and 'init_cfg' in parameters, name
