"""Whole runs of the dense recipe, and the standardising neck that it uses."""

import shutil

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.dataset import Compose, pseudo_collate
from strategies import random_tensor
from torch.testing import assert_close
from toy import COLOURS, make_dense_toy_config, make_pseudo_labels, paint

from mmllocnet import Detector, InputError, evaluate, train
from mmllocnet.datasets import build_pipeline
from mmllocnet.engine.checkpoints import read_checkpoint
from mmllocnet.models import ViewAdaptationNeck
from mmllocnet.ops import iou


def build_neck(**options):
    defaults = dict(kernel_size=1, normalize=False, standardize=True, activation=False)
    return ViewAdaptationNeck([3, 4], 5, [[1, 0], [1]], **{**defaults, **options})


def test_a_dense_run_learns_to_localise_and_to_detect(dense_run):
    _, metrics = dense_run
    assert list(metrics['stages']) == ['phase one', 'mining', 'round 1', 'round 2']
    assert metrics['stages']['mining']['CorLoc'] == 100
    assert metrics['stages']['round 2']['CorLoc'] > 85
    assert metrics['stages']['round 2']['agreement'] > 0.6
    assert metrics['test']['voc/mAP'] > 85
    assert metrics['prompted_classes'] == []


def test_a_dense_run_resumed_mid_round_ends_as_an_uninterrupted_one(
    dense_run, squares_dataset, tmp_path
):
    shutil.copy(dense_run[0] / 'epoch_2.pth', tmp_path)
    assert train(make_dense_toy_config(squares_dataset, tmp_path), resume=True) == dense_run[1]
    weights = [read_checkpoint(x / 'model.pth')['state_dict'] for x in (tmp_path, dense_run[0])]
    assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize('tta', [False, True])
def test_a_dense_detector_finds_an_off_centre_square_in_original_pixels(dense_run, tta):
    detector = Detector(dense_run[0] / 'model.pth', 0.1, 'cpu', tta)
    gt_box = [20, 80, 100, 170]
    for name in COLOURS:
        detections = detector(paint([gt_box], [name], size=(256, 192)))
        assert detections.names[0] == name
        ious = iou(torch.from_numpy(detections.boxes), torch.tensor([gt_box]).float())
        # A flipped copy's box that was not flipped back would have no overlap.
        assert ious[0] > 0.6 and ious.min() > 0


def test_evaluating_a_dense_model_repeats_the_run_s_metrics(dense_run, squares_dataset, tmp_path):
    cfg, checkpoint = make_dense_toy_config(squares_dataset, tmp_path), dense_run[0] / 'model.pth'
    assert evaluate(cfg, checkpoint, ['test'])['test'] == dense_run[1]['test']
    assert evaluate(cfg, checkpoint, ['test'], tta=True)['test']['voc/mAP'] > 85


def test_training_fits_the_neck_to_the_training_images(dense_run, squares_dataset):
    detector = Detector(dense_run[0] / 'model.pth', device='cpu')
    items = [detector.pipeline(dict(img_path=str(x))) for x in squares_dataset.glob('train/*')]
    model = detector.model
    feats = model.backbone(model.data_preprocessor(pseudo_collate(items))['inputs'])
    for statistics, maps in zip(model.neck.statistics, feats, strict=True):
        std, mean = torch.std_mean(maps, (0, 2, 3))
        assert_close((statistics.mean, statistics.std), (mean, std), atol=0.05, rtol=0)


@pytest.mark.parametrize('flip_prob', [0.0, 1.0])
def test_a_view_head_gets_a_crop_whose_boxes_match_its_map(monkeypatch, flip_prob):
    options = dict(model__num_classes=3, model__crop_cells=81, model__flip_prob=flip_prob)
    cfg = make_dense_toy_config('.', '.', **options)
    model, gt_box = MODELS.build(cfg.model), [88, 56, 112, 72]
    pipeline = Compose(build_pipeline(cfg.train_dataloader.dataset.pipeline))
    item = pipeline(dict(img=np.array(paint([gt_box], ['red'])), tags=[0], num_classes=3))
    item['data_samples'].view, item['data_samples'].gt_instances = 0, make_pseudo_labels()
    item['data_samples'].gt_instances.bboxes = torch.tensor([gt_box]).float()
    calls = []
    monkeypatch.setattr(model.view_branches[0], 'loss', lambda *args: calls.append(args) or {})
    model(**model.data_preprocessor(pseudo_collate([item])), mode='loss')

    (((maps,), (sample,)),) = calls
    assert maps.shape[2:] == (9, 9) and sample.img_shape == (72, 72)
    tokens = maps[0].permute(1, 2, 0)
    cells = ((tokens - tokens.flatten(0, 1).median(0).values).norm(dim=2) > 1e-3).nonzero()
    expected = 8.0 * torch.cat([cells.amin(0).flip(0), cells.amax(0).flip(0) + 1])
    assert_close(sample.gt_instances.bboxes[0], expected)


def test_a_standardising_neck_convolves_the_standardised_maps():
    neck = build_neck()
    feats = [7 + 3 * random_tensor(2, 3, 4, 5), -2 + 0.1 * random_tensor(2, 4, 4, 5, seed=1)]
    assert neck.needs_statistics
    neck.fit_statistics([x.permute(0, 2, 3, 1).flatten(0, 2) for x in feats])
    first, second = (
        torch.nn.functional.batch_norm(x, None, None, training=True, eps=1e-12) for x in feats
    )
    expected = neck.blocks[0](torch.cat([second, first], 1)), neck.blocks[1](second)

    loaded = build_neck()
    loaded.load_state_dict(neck.state_dict())
    assert not loaded.needs_statistics
    assert_close(loaded(feats), expected, atol=1e-4, rtol=0)


def test_a_constant_channel_is_not_amplified_without_bound():
    neck, tokens = build_neck(), torch.tensor([[5.0, 1, 2], [5, 3, 6]])
    neck.fit_statistics([tokens, torch.ones(2, 4)])
    # The least deviation is a twentieth of the mean one.
    assert neck.statistics[0].std.tolist() == pytest.approx([0.05, 1, 2], abs=1e-5)
    assert all(x.isfinite().all() for x in neck([torch.ones(1, 3, 2, 2), torch.ones(1, 4, 2, 2)]))


@pytest.mark.parametrize('options', [dict(kernel_size=3), dict(normalize=True)])
def test_standardisation_that_cannot_be_folded_is_refused(options):
    with pytest.raises(InputError, match='standardize needs kernel_size=1 and normalize=False'):
        build_neck(**options)
