"""Files written by the first release still detect and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from toy import CUSTOM, make_dense_toy_config, make_toy_config

from mmllocnet import Detector, InputError, evaluate, load_config, train

FIXTURES = Path(__file__).parent / 'data/format_1'


def test_a_format_1_model_gives_the_same_detections():
    detector = Detector(FIXTURES / 'model.pth', score_thr=0.2, device='cpu')
    for file_name, expected in json.loads((FIXTURES / 'detections.json').read_text()).items():
        detections = detector(FIXTURES / file_name)
        assert detections.names == expected['names']
        np.testing.assert_allclose(detections.boxes, expected['boxes'], atol=0.02)
        np.testing.assert_allclose(detections.scores, expected['scores'], atol=1e-3)


@pytest.mark.parametrize('epoch', [1, 3], ids=['phase one', 'mid-round'])
def test_a_format_1_checkpoint_resumes_to_a_good_model(tmp_path, epoch):
    shutil.copy(FIXTURES / f'epoch_{epoch}.pth', tmp_path)
    # The shipped config differs in its backbone, schedule and pipelines: the saved ones are used.
    metrics = train(load_config(CUSTOM, FIXTURES / 'squares', tmp_path), resume=True)
    assert list(metrics['stages']) == ['phase one', 'mining', 'round 1', 'round 2']
    assert metrics['stages']['round 2']['CorLoc'] > 85
    assert metrics['test']['voc/mAP'] > 75
    # The epochs before the checkpoint are not repeated.
    assert min(path.name for path in tmp_path.glob('epoch_*.pth')) == f'epoch_{epoch}.pth'


def test_a_format_1_checkpoint_refuses_other_options_and_other_configs(tmp_path):
    checkpoint = str(FIXTURES / 'epoch_3.pth')
    cfg = load_config(CUSTOM, FIXTURES / 'squares', tmp_path, {'optim_wrapper.optimizer.lr': 0.5})
    with pytest.raises(InputError, match='optimizer.lr: saved 0.01, requested 0.5$'):
        train(cfg, resume=checkpoint)
    cfg = load_config(CUSTOM.with_name('ml-locnet_dinov2-b_custom.py'), work_dir=tmp_path)
    with pytest.raises(InputError, match='model.backbone: saved .*ColourBackbone.*vit_base'):
        train(cfg, resume=checkpoint)


@pytest.mark.parametrize('make_config', [make_toy_config, make_dense_toy_config])
def test_a_format_1_model_is_evaluated_under_today_s_defaults(tmp_path, make_config):
    cfg = make_config(FIXTURES / 'squares', tmp_path, model__neck__out_channels=48)
    assert (
        cfg.model.neck.out_channels != Detector(FIXTURES / 'model.pth').model.neck.out_channels[0]
    )
    assert evaluate(cfg, FIXTURES / 'model.pth', ['train'])['train']['voc/CorLoc'] > 85
