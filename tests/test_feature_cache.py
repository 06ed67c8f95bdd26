import os
import shutil

import pytest
import torch
from mmengine.dataset import pseudo_collate
from torch.testing import assert_close
from toy import make_toy_config, paint

from mmllocnet import InputError, train
from mmllocnet.apis.config import build_runner


def extract_features(root, work_dir, cached=True, **options):
    """The first image's first map, as training gets it."""
    options = dict(options, default_hooks__cache__features=cached, model__num_classes=3)
    torch.manual_seed(0)
    runner = build_runner(
        make_toy_config(root, work_dir, train_dataloader__dataset__indices=3, **options)
    )
    runner.call_hook('before_train')
    item = runner.train_dataloader.dataset[0]
    assert ('features' in item['data_samples']) == (item['inputs'].numel() == 0) == cached
    batch = runner.model.data_preprocessor(pseudo_collate([item]))
    with torch.no_grad():
        return runner.model.eval().feature_extractor(*batch.values())[0].float().cpu()


RESNET = dict(_delete_=True, type='ResNet', depth=18, base_channels=4, frozen_stages=4)


@pytest.mark.parametrize(
    'variants',
    [
        [
            {},
            dict(model__backbone__seed=1),
            dict(model__precision='auto'),
            dict(model__data_preprocessor=dict(type='MLLocNetDataPreprocessor', bgr_to_rgb=False)),
        ],
        [dict(model__backbone=dict(RESNET, out_indices=x)) for x in ((0, 1, 2), (1, 2, 3))],
    ],
)
def test_cached_features_follow_the_weights_and_the_settings(squares_dataset, tmp_path, variants):
    results = [extract_features(squares_dataset, tmp_path, **options) for options in variants]
    assert len({result.sum().item() for result in results}) == len(variants)
    assert_close(results[-1], extract_features(squares_dataset, tmp_path, False, **variants[-1]))


def test_fp32_features_are_not_rounded_in_the_cache(squares_dataset, tmp_path):
    features = extract_features(squares_dataset, tmp_path)
    assert_close(features, extract_features(squares_dataset, tmp_path, cached=False))
    assert (features != features.bfloat16()).float().mean() > 0.99


def test_a_replaced_image_is_read_again_even_with_its_old_date(squares_dataset, tmp_path):
    root, results = shutil.copytree(squares_dataset, tmp_path / 'data'), []
    for name in ('red', 'blue'):
        paint([[0, 0, 128, 96]], [name]).save(root / 'train/00.png', compress_level=0)
        os.utime(root / 'train/00.png', (0, 0))
        results.append(extract_features(root, tmp_path))
    assert_close(results[1], extract_features(root, tmp_path, cached=False))
    assert not torch.equal(*results)


@pytest.mark.parametrize('probability', [0.5, 0.001])
def test_a_random_pipeline_cannot_fill_the_cache(squares_dataset, tmp_path, probability):
    cfg = make_toy_config(squares_dataset, tmp_path)
    cfg.train_dataloader.dataset.pipeline.insert(1, dict(type='RandomFlip', prob=probability))
    with pytest.raises(InputError, match='pipeline is random'):
        train(cfg)


def test_a_cache_with_room_for_some_images_changes_no_result(
    trained_run, squares_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv('MMLLOCNET_CACHE', str(tmp_path / 'cache'))
    monkeypatch.setenv('MMLLOCNET_CACHE_GB', '0.001')
    metrics = train(make_toy_config(squares_dataset, tmp_path / 'run'))
    assert 5 < len(list(tmp_path.glob('cache/**/*.safetensors'))) < 20
    assert metrics['test'] == trained_run[1]['test']
