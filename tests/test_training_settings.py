"""Ordinary MMDetection settings work, or are refused in one line."""

import json
import shutil

import pytest
import torch
from mmengine.config import Config
from toy import CUSTOM, make_toy_config

from mmllocnet import InputError, train
from mmllocnet.apis import cli, training_checks
from mmllocnet.apis.config import build_dataset, build_runner, set_classes

AMP = dict(type='AmpOptimWrapper', loss_scale='dynamic')


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(train_dataloader__dataset__type='VOCDataset'), 'VOCDataset .* use VOCTagDataset'),
        (dict(train_cfg__type='EpochBasedTrainLoop'), "must be 'MultiViewCoTrainLoop'"),
        (dict(train_cfg__max_epochs=3), 'max_epochs .* set train_cfg.phase_one_epochs'),
        (dict(optim_wrapper=AMP, device='cpu'), r'--amp\) needs a CUDA GPU'),
    ],
)
def test_an_unusable_setting_is_refused_before_the_data_is_read(tmp_path, options, message):
    with pytest.raises(InputError, match=message) as error:
        train(make_toy_config(tmp_path / 'no data', tmp_path / 'run', **options))
    assert '\n' not in str(error.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    'device, has_bf16, precision, wrapper, expected',
    [
        ('cuda', False, 'auto', {}, dict(AMP, dtype='float16')),
        ('cuda', False, 'fp32', {}, {}),
        ('cuda', True, 'auto', {}, {}),
        ('cuda', True, 'auto', AMP, AMP),
        ('cpu', False, 'auto', dict(AMP, dtype='float16'), {}),
    ],
)
def test_float16_is_the_default_only_on_a_gpu_without_bfloat16(
    monkeypatch, device, has_bf16, precision, wrapper, expected
):
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: (7 + has_bf16, 0))
    cfg = Config(dict(model=dict(precision=precision), optim_wrapper=wrapper))
    training_checks.adapt_mixed_precision(cfg, torch.device(device))
    assert cfg.optim_wrapper == expected


def test_the_layout_and_the_device_reach_the_config():
    arguments = [str(CUSTOM), '--layout', 'yolo', '--device', 'cpu']
    cfg = cli.config_from(cli.config_parser('').parse_args(arguments))
    assert cfg.train_dataloader.dataset.layout == cfg.test_dataloader.dataset.layout == 'yolo'
    assert cfg.device == 'cpu'


def test_the_runner_uses_a_prebuilt_dataset_on_the_selected_device(
    squares_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr('mmengine.device.utils.DEVICE', 'mps')
    cfg = make_toy_config(squares_dataset, tmp_path, device='mps')
    dataset = build_dataset(cfg.train_dataloader)
    set_classes(cfg, dataset.metainfo['classes'])
    runner = build_runner(cfg)
    runner.add_dataset(cfg.train_dataloader.dataset, dataset)
    assert runner.train_dataloader.dataset is dataset
    assert {parameter.device.type for parameter in runner.model.parameters()} == {'cpu'}


def test_the_training_images_are_never_called_a_test_set(trained_run, squares_dataset, tmp_path):
    shutil.copy(trained_run[0] / 'epoch_5.pth', tmp_path)
    options = dict(test_dataloader__dataset__held_out=False, log_level='INFO')
    metrics = train(make_toy_config(squares_dataset, tmp_path, **options), resume=True)
    assert metrics['test'] == {} and metrics['train_detection']['voc/mAP'] > 85
    assert json.loads((tmp_path / 'metrics.json').read_text()) == metrics
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert 'Epoch(training images)' in log and '(test)' not in log
    report = (tmp_path / 'report.html').read_text()
    assert 'images that training has seen' in report and 'held-out' not in report
