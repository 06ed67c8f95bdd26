"""Every shipped config takes a step in each of its phases, with random weights on a small image."""

import copy

import mmengine
import numpy as np
import pytest
import timm
import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.dataset import Compose, pseudo_collate
from mmengine.optim import build_optim_wrapper
from toy import CUSTOM, DEVICES, REPO, ROI_CUSTOM, make_pseudo_labels, paint

from mmllocnet import load_config, train
from mmllocnet.datasets import build_pipeline
from mmllocnet.engine.acceleration_hook import accelerate_detector
from mmllocnet.models import backbones
from mmllocnet.utils.configs import find_leaf_datasets, iter_nested_dicts

CONFIGS = sorted(
    x for x in REPO.glob('configs/*/*.py') if x.parent.name not in ('_base_', 'retrain')
)


@pytest.fixture(autouse=True)
def random_weights(monkeypatch):
    def create_model(name, pretrained, **options):
        if 'vgg' not in name:
            # Narrow layers keep the networks quick to build.
            return timm.create_model(
                name, **options, **(dict(embed_dim=24, num_heads=2) if 'vit' in name else {})
            ), None
        net = timm.create_model(name, **options, mlp_ratio=1 / 64)
        net.pre_logits.fc2 = torch.nn.Conv2d(64, 64, 1)
        return net, None

    monkeypatch.setattr(backbones, 'create_timm_model', create_model)


def shrink(cfg):
    cfg.optim_wrapper.pop('accumulative_counts', None)
    for part in iter_nested_dicts([cfg.model, cfg.train_dataloader, cfg.test_dataloader]):
        for key, small in dict(scale=(64, 64), num_patches=20, long_side=100, max_boxes=20).items():
            if key in part:
                part[key] = small
        if 'fc_channels' in part:
            part['fc_channels'] = [64] * len(part['fc_channels'])


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('path', CONFIGS, ids=lambda path: path.stem)
def test_a_config_builds_and_takes_a_step(path, device):
    cfg = load_config(path)
    shrink(cfg)
    model = MODELS.build(cfg.model).to(device)
    accelerate_detector(model)
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    for part in filter(None, (cfg.train_cfg.get('miner'), cfg.train_cfg.get('consensus'))):
        TASK_UTILS.build(part)
    image = dict(
        img=np.asarray(paint([[9, 9, 70, 70]], ['red'])), tags=[0], num_classes=model.num_classes
    )
    training, testing = (
        Compose(build_pipeline(find_leaf_datasets(loader)[0]['pipeline']))(dict(image))
        for loader in (cfg.train_dataloader, cfg.test_dataloader)
    )

    for phase, branches in enumerate(([model.mil_branch], model.view_branches), 1):
        if not len(branches):
            continue
        batch = [copy.deepcopy(training) for _ in branches]
        for view, item in enumerate(batch if phase == 2 else []):
            item['data_samples'].view = view
            item['data_samples'].gt_instances = make_pseudo_labels()
        heads = [next(getattr(branch, 'head', branch).parameters()) for branch in branches]
        before = [weight.clone() for weight in heads]
        assert model.train().train_step(pseudo_collate(batch), optimizer)['loss'].isfinite()
        assert not any(map(torch.equal, before, heads))
        model.set_phase(phase)
        (sample,) = model.eval().test_step(pseudo_collate([testing]))
        assert sample.top_instances.bboxes.shape == (model.num_classes, 4)
        assert 0 <= sample.pred_instances.bboxes.min() <= sample.pred_instances.bboxes.max() <= 128


def test_the_data_root_reaches_datasets_and_evaluators():
    path = REPO / 'configs/ml_locnet/ml-locnet_vgg16_coco.py'
    for cfg in (load_config(path, 'there'), load_config(path, options=dict(data_root='there'))):
        assert (
            cfg.train_dataloader.dataset.data_root
            == cfg.test_dataloader.dataset.data_root
            == 'there'
        )
        assert cfg.test_evaluator.ann_file == 'there/annotations/instances_val2017.json'


def test_the_model_index_lists_every_config_and_no_other():
    imports = mmengine.load(REPO / 'model-index.yml')['Import']
    metafiles = [mmengine.load(REPO / path) for path in imports]
    listed = {x['Name']: REPO / x['Config'] for metafile in metafiles for x in metafile['Models']}
    assert listed == {path.stem: path for path in CONFIGS}
    assert all((REPO / x['Collections'][0]['README']).is_file() for x in metafiles)


def test_the_shipped_roi_recipe_localises_with_a_toy_backbone_and_short_epochs(
    squares_dataset, tmp_path
):
    options = {
        'model.backbone': dict(_delete_=True, type='ColourBackbone', stride=14),
        'device': 'cpu',
    }
    cfg = load_config(ROI_CUSTOM, squares_dataset, tmp_path, options)
    cfg.train_dataloader.sampler.min_samples = 100
    assert train(cfg)['stages']['round 2']['CorLoc'] > 85


def test_the_shipped_dense_recipe_localises_with_a_toy_backbone_and_small_inputs(
    squares_dataset, tmp_path
):
    options = {
        'model.backbone': dict(_delete_=True, type='ColourBackbone', stride=14),
        'train_dataloader.sampler.min_samples': 300,
        'device': 'cpu',
    }
    cfg = load_config(CUSTOM, squares_dataset, tmp_path, options)
    # Squares of about 4 cells: these short epochs do not fit the extent of larger, flat ones.
    cfg.auto_resolution = None
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset.pipeline[1].num_patches = 108
    assert train(cfg)['stages']['round 2']['CorLoc'] > 85
