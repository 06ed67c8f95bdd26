"""Whole runs on a GPU. Without one, they are skipped."""

import pytest
import torch
from toy import make_dense_toy_config, make_toy_config

from mmllocnet import Detector, evaluate, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')

AMP = dict(optim_wrapper__type='AmpOptimWrapper', optim_wrapper__loss_scale='dynamic')
WORKERS = dict(train_dataloader__num_workers=2, train_dataloader__pin_memory=True)


@pytest.mark.parametrize(
    'make_config', [make_toy_config, make_dense_toy_config], ids=['roi', 'dense']
)
@pytest.mark.parametrize(
    'options, has_bf16',
    [
        ({}, True),
        (WORKERS, True),
        (AMP, True),
        (dict(model__precision='auto'), True),
        (dict(model__precision='auto'), False),
    ],
    ids=['float32', 'workers', 'amp', 'bfloat16', 'float16'],
)
def test_training_on_a_gpu_gives_a_model_that_the_cpu_scores_alike(
    squares_dataset, tmp_path, monkeypatch, make_config, options, has_bf16
):
    if not has_bf16:
        monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda *_: (7, 5))
    metrics = train(make_config(squares_dataset, tmp_path, device='cuda', **options))
    assert metrics['stages']['round 2']['CorLoc'] > 85
    on_cpu = evaluate(make_config(squares_dataset, tmp_path), tmp_path / 'model.pth', ['train'])
    assert on_cpu['train']['voc/CorLoc'] > 85


def test_the_dense_recipe_learns_from_crops_on_a_gpu(squares_dataset, tmp_path):
    cfg = make_dense_toy_config(squares_dataset, tmp_path, device='cuda', model__crop_cells=144)
    assert train(cfg)['stages']['round 2']['CorLoc'] > 85


@pytest.mark.parametrize('tta', [False, True])
@pytest.mark.parametrize('run_name', ['trained_run', 'dense_run'])
def test_batched_detection_on_a_gpu_finds_the_cpu_s_top_classes(
    request, run_name, squares_dataset, tta
):
    checkpoint = request.getfixturevalue(run_name)[0] / 'model.pth'
    sources = [squares_dataset / 'train', squares_dataset / 'missing.png']
    on_gpu, on_cpu = (
        list(Detector(checkpoint, 0.3, device, tta).stream(sources)) for device in ('cuda', 'cpu')
    )
    assert [x.error for x in on_gpu] == [x.error for x in on_cpu]
    assert [set(x.names) for x in on_gpu] == [set(x.names) for x in on_cpu]
