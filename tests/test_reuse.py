"""Other people's parts in our detector, and ours in their tools."""

import copy
import json
import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
import torchvision
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from strategies import random_tensor
from torch.testing import assert_close
from toy import COLOURS, REPO, make_toy_config, paint

from mmllocnet import Detector, InputError, load_config, train
from mmllocnet.apis.config import build_runner, set_classes
from mmllocnet.engine.contract import check_model

EXAMPLES = REPO / 'docs/examples'


def test_a_third_party_s_head_trains_through_both_phases(squares_dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    (tmp_path / 'mine.py').write_text(
        "_base_ = __import__('mmllocnet').__path__[0] + "
        "'/.mim/configs/ml_locnet/ml-locnet_dinov2-s_custom.py'\n"
        "custom_imports = dict(imports=['mmllocnet', 'max_head'])\n"
        "model = dict(head=dict(_delete_=True, type='MaxHead'))\n"
    )
    cfg = make_toy_config(squares_dataset, tmp_path)
    cfg.model.head = load_config(tmp_path / 'mine.py').model.head
    assert train(cfg)['stages']['round 2']['CorLoc'] > 80
    assert type(Detector(tmp_path / 'model.pth').model.mil_branch.head).__name__ == 'MaxHead'


def test_a_head_that_asks_for_feature_maps_learns_the_tags_from_them(
    squares_dataset, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    import_module('cam_head')
    options = dict(model__encoder__fc_channels=[], train_cfg__round_epochs=[])
    cfg = make_toy_config(squares_dataset, tmp_path, **options)
    cfg.model.head = dict(type='CAMHead')
    train(cfg)
    detector = Detector(tmp_path / 'model.pth')
    for name in COLOURS:
        image = np.asarray(paint([[40, 20, 85, 65]], [name]))[..., ::-1]
        assert detector(image).names[0] == name


def test_the_loop_trains_a_model_that_is_not_ours(squares_dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import_module('colour_model')
    cfg = make_toy_config(squares_dataset, tmp_path, optim_wrapper__optimizer__lr=0.2)
    cfg.model = dict(type='ColourModel', num_classes=3)
    cfg.train_cfg.miner = dict(type='HeatmapMiner', voters=3, threshold=0.1)
    cfg.default_hooks.cache.features = False
    generator = dict(type='SelectiveSearch', min_side=30)
    cfg.train_dataloader.dataset.pipeline[1] = dict(
        type='GenerateProposals', generator=generator, long_side=128
    )
    runner = build_runner(cfg)
    runner.train()
    assert runner.train_loop.history['round 2']['CorLoc'] > 90

    cfg.model = dict(type='BaseDataPreprocessor')
    with pytest.raises(InputError, match='has no num_classes, num_views'):
        check_model(MODELS.build(cfg.model))


def test_an_fpn_and_fcos_view_heads_localise(squares_dataset, tmp_path, monkeypatch):
    if not find_spec('mmcv._ext'):
        monkeypatch.setattr('mmdet.models.dense_heads.base_dense_head.batched_nms', run_batched_nms)
    cfg, example = make_toy_config(squares_dataset, tmp_path), load_config(EXAMPLES / 'fpn_fcos.py')
    cfg.model.neck, cfg.model.view_head = example.model.neck, example.model.view_head
    cfg.optim_wrapper.optimizer.lr, cfg.train_cfg.round_epochs = 3e-3, [4, 1]
    metrics = train(cfg)
    assert metrics['stages']['round 2']['CorLoc'] > 90 and metrics['test']['voc/mAP'] > 85


def run_batched_nms(boxes, scores, labels, config):
    kept = torchvision.ops.batched_nms(boxes, scores, labels, config['iou_threshold'])
    return torch.cat([boxes, scores[:, None]], 1)[kept], kept


def test_our_modules_teach_a_stock_fast_r_cnn_from_labels_alone():
    torch.manual_seed(0)
    config = load_config(EXAMPLES / 'fast_rcnn_wsddn.py').model
    config.backbone.update(base_channels=4, frozen_stages=4, init_cfg=None)
    config.neck.in_channels = [16, 32, 64, 128]
    config.roi_head.update(num_classes=2)
    config.roi_head.encoder.fc_channels = [32]
    model, regions = MODELS.build(config), torch.tensor([[0.0, 0, 64, 96], [64, 0, 128, 96]])

    def make_batch():
        inputs, samples = [], []
        for label, name in enumerate(['red', 'blue']):
            image = np.array(paint([regions[label].int().tolist()], [name]))
            inputs.append(torch.from_numpy(image).permute(2, 0, 1))
            sample = DetDataSample(metainfo=dict(img_shape=(96, 128), scale_factor=(2.0, 4.0)))
            sample.proposals = InstanceData(bboxes=regions.repeat(4, 1))
            sample.gt_instances = InstanceData(labels=torch.tensor([label]))
            samples.append(sample)
        return dict(inputs=inputs, data_samples=samples)

    optimizer = OptimWrapper(torch.optim.Adam(model.parameters(), 1e-3))
    model.train()
    losses = [model.train_step(make_batch(), optimizer)['loss'] for _ in range(60)]
    assert losses[-1] < 0.1 < losses[0]
    for label, sample in enumerate(model.eval().test_step(make_batch())):
        assert sample.pred_instances.labels[0] == label
        assert sample.pred_instances.bboxes[0].tolist() in ([0, 0, 32, 24], [32, 0, 64, 24])


def test_an_mmdet_backbone_gives_the_views_their_taps(squares_dataset, tmp_path):
    resnet = dict(_delete_=True, type='ResNet', depth=18, base_channels=4, out_indices=(0, 1, 2))
    model = MODELS.build(make_toy_config(squares_dataset, tmp_path, model__backbone=resnet).model)
    images = random_tensor(1, 3, 64, 64)
    fine, _, coarse = model.eval().backbone(images)
    taps = torch.cat([torch.nn.functional.avg_pool2d(fine, 4), coarse], 1)
    assert_close(model.extract_feat(images)[0], model.neck.blocks[0](taps).relu())
    assert model.view_extractor.strides == [16, 16, 16]


def test_mmdet_s_preprocessor_gives_the_same_result(trained_run, squares_dataset, tmp_path):
    preprocessor = dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=48,
    )
    cfg = make_toy_config(squares_dataset, tmp_path, model__data_preprocessor=preprocessor)
    assert train(cfg)['test'] == pytest.approx(trained_run[1]['test'])


@pytest.mark.parametrize('as_file', [False, True])
def test_mmdet_s_inference_calls_agree_with_ours(trained_run, squares_dataset, tmp_path, as_file):
    image, checkpoint = paint([[40, 20, 85, 65]], ['green']), str(trained_run[0] / 'model.pth')
    image.save(tmp_path / 'a.png')
    source = str(tmp_path / 'a.png') if as_file else np.asarray(image)[..., ::-1].copy()
    expected = Detector(checkpoint, score_thr=0, device='cpu')(source).boxes[0].tolist()
    cfg = make_toy_config(squares_dataset, tmp_path, model__num_classes=3)

    detections = inference_detector(
        init_detector(copy.deepcopy(cfg), checkpoint, 'random', 'cpu'), source
    )
    assert detections.pred_instances.bboxes[0].tolist() == pytest.approx(expected)
    inferencer = DetInferencer(cfg, checkpoint, 'cpu', palette='random', show_progress=False)
    assert inferencer(source)['predictions'][0]['bboxes'][0] == pytest.approx(expected)


def test_mmdet_s_own_tools_train_and_test_with_mmengine_s_hooks(
    squares_dataset, tmp_path, monkeypatch
):
    cfg = make_toy_config(
        squares_dataset, tmp_path, custom_hooks=[dict(type='CheckInvalidLossHook')]
    )
    cfg.visualizer.name = 'own-tools'
    cfg.custom_imports = dict(imports=['mmllocnet', 'toy'])
    set_classes(cfg, list(COLOURS))
    cfg.dump(tmp_path / 'toy_cfg.py')
    monkeypatch.setattr(sys, 'argv', ['', str(tmp_path / 'toy_cfg.py')])
    tools = Path(mmdet.__file__).parent / '.mim/tools'
    runpy.run_path(str(tools / 'train.py'), run_name='__main__')
    sys.argv += [str(tmp_path / 'model.pth'), '--work-dir', str(tmp_path / 'tested')]
    runpy.run_path(str(tools / 'test.py'), run_name='__main__')

    scalars = next(tmp_path.glob('*/vis_data/scalars.json')).read_text()
    assert '"agreement"' in scalars
    assert json.loads(next(tmp_path.glob('tested/*/*.json')).read_text())['voc/mAP'] > 85


@pytest.mark.skipif(not find_spec('mmcv._ext'), reason='Faster R-CNN needs the compiled mmcv')
def test_faster_r_cnn_retrains_on_localizations_and_our_metric_scores_it(
    trained_run, squares_dataset, tmp_path
):
    cfg = load_config(next(REPO.glob('configs/retrain/*.py')), work_dir=tmp_path)
    data = dict(data_prefix=dict(img=str(squares_dataset)), metainfo=dict(classes=list(COLOURS)))
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data, type='CocoDataset', data_root=None, indices=4)
        loader.dataset.ann_file = str(trained_run[0] / 'localizations.json')
        next(x for x in loader.dataset.pipeline if x.type == 'Resize').scale = (128, 96)
    cfg.model.backbone.init_cfg = None
    cfg.model.roi_head.bbox_head.num_classes = 3
    cfg.train_cfg.max_epochs = 1
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert runner.iter == 2 and 0 < runner.message_hub.get_scalar('train/loss').current() < 100
    assert 0 <= runner.message_hub.get_scalar('val/voc/mAP').current() <= 100
