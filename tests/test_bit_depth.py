"""A dark and a bright 12-bit frame get the same gain in every job."""

import runpy
import shutil
import sys
import uuid

import cv2
import numpy as np
import pytest
from mmdet.apis import DetInferencer, inference_detector, init_detector
from toy import REPO, ROI_CUSTOM, make_squares, make_toy_config

from mmllocnet import Detector, evaluate, export, train
from mmllocnet.apis import report, write_report
from mmllocnet.datasets import build_pipeline, transforms
from mmllocnet.datasets.feature_cache import LoadCachedFeatures
from mmllocnet.utils.files import read_json, write_json

# The maximum of each frame at 12 bits. At its own 10 bits, that of the dark frame would be 249.
DARK, BRIGHT = 62, 255


def save_frame(path, brightest, pixels=None):
    pixels = np.arange(96 * 128).reshape(96, 128) // 2048 if pixels is None else pixels
    cv2.imwrite(str(path), (pixels / pixels.max() * brightest).round().astype(np.uint16))
    return path


def record_maxima(patch, module):
    """Return the set that receives the maximum of each image that ``module`` reads."""
    maxima, read_image = set(), module.read_image

    def read_and_record(*args, **options):
        image = read_image(*args, **options)
        maxima.add(int(image.pixels.max()))
        return image

    patch.setattr(module, 'read_image', read_and_record)
    return maxima


def make_config(root, work_dir):
    cfg = make_toy_config(
        root,
        work_dir,
        train_cfg__phase_one_epochs=1,
        train_cfg__round_epochs=[1],
        train_dataloader__sampler__min_samples=0,
        log_level='INFO',
        # Runners of one name that start in the same second share a log file.
        experiment_name=uuid.uuid4().hex,
    )
    cfg.train_cfg.mining_pipeline = [dict(step) for step in cfg.test_dataloader.dataset.pipeline]
    return cfg


@pytest.fixture(scope='module')
def run_12_bit(tmp_path_factory):
    """The data root, the work dir and the image maxima of a run with one bright frame."""
    root, work_dir = tmp_path_factory.mktemp('frames'), tmp_path_factory.mktemp('run')
    make_squares(root, 'train', 5, seed=0)
    make_squares(root, 'val', 2, seed=1)
    for path in root.glob('*/*.png'):
        save_frame(path, 4095 if path == root / 'train/00.png' else 1000, cv2.imread(str(path)))
    with pytest.MonkeyPatch.context() as patch:
        maxima = record_maxima(patch, transforms)
        train(make_config(root, work_dir))
    return root, work_dir, maxima


def test_training_uses_logs_and_stores_one_bit_depth(run_12_bit):
    _, work_dir, maxima = run_12_bit
    assert maxima == {DARK, BRIGHT}
    assert 'read as 12-bit data' in next(work_dir.glob('*/*.log')).read_text()
    assert Detector(work_dir / 'epoch_1.pth', tta=True).bit_depth == 12


def test_resuming_keeps_the_bit_depth(run_12_bit, tmp_path):
    root = shutil.copytree(run_12_bit[0], tmp_path / 'data')
    save_frame(root / 'val/00.png', 16383)
    train(make_config(root, tmp_path / 'run'), resume=str(run_12_bit[1] / 'epoch_2.pth'))
    assert Detector(tmp_path / 'run/model.pth').bit_depth == 12
    assert 'saved settings' not in next(tmp_path.glob('run/*/*.log')).read_text()


def test_evaluation_of_dark_frames_uses_the_stored_bit_depth(run_12_bit, tmp_path, monkeypatch):
    root, work_dir, _ = run_12_bit
    monkeypatch.setenv('MMLLOCNET_CACHE', str(tmp_path / 'cache'))
    maxima = record_maxima(monkeypatch, transforms)
    drawn_maxima = record_maxima(monkeypatch, sys.modules[evaluate.__module__])
    cfg = make_config(root, tmp_path)
    evaluate(cfg, work_dir / 'model.pth', ['test'], show_dir=tmp_path / 'drawings')
    assert maxima == drawn_maxima == {DARK}


def test_the_feature_cache_key_includes_the_bit_depth():
    steps = [build_pipeline([dict(type='LoadImageFromFile', bit_depth=x)]) for x in (10, 12)]
    first, second = (LoadCachedFeatures(x, 'model').cache for x in steps)
    assert first.directory != second.directory


@pytest.mark.parametrize('brightest, expected', [(1000, DARK), (16383, 255)])
def test_a_detector_call_uses_the_stored_bit_depth_if_it_fits(
    run_12_bit, tmp_path, monkeypatch, brightest, expected
):
    maxima = record_maxima(monkeypatch, transforms)
    detector = Detector(run_12_bit[1] / 'model.pth', score_thr=1)
    detections = detector(save_frame(tmp_path / 'a.png', brightest))
    assert maxima == {expected} and np.asarray(detections.draw()).max() == expected


@pytest.mark.parametrize(
    'has_bit_depth, samples, expected',
    [
        (False, [1000, 4095], [DARK, BRIGHT]),
        (True, [1000], [DARK]),
        (True, [1000, 16383], [16, 255]),
    ],
)
def test_detect_and_the_yolo_export_use_one_bit_depth(
    run_12_bit, trained_run, tmp_path, monkeypatch, has_bit_depth, samples, expected
):
    paths = [str(save_frame(tmp_path / f'{value}.png', value)) for value in samples]
    model_path = (run_12_bit[1] if has_bit_depth else trained_run[0]) / 'model.pth'
    maxima = record_maxima(monkeypatch, transforms)
    arguments = [str(model_path), *paths, '--out', str(tmp_path / 'out')]
    monkeypatch.setattr(sys, 'argv', ['detect.py', *arguments])
    runpy.run_path(str(REPO / 'tools/detect.py'))['main']()
    assert maxima == set(expected)
    export(tmp_path / 'out/detections.json', tmp_path / 'yolo', 'yolo')
    exported = [cv2.imread(str(tmp_path / f'yolo/images/{value}.png')) for value in samples]
    assert [pixels.max() for pixels in exported] == expected


def test_the_report_uses_the_recorded_bit_depth(run_12_bit, tmp_path, monkeypatch):
    root, work_dir, _ = run_12_bit
    shutil.copy(work_dir / 'metrics.json', tmp_path)
    content = read_json(work_dir / 'localizations.json')
    content['info']['bit_depth'] = 12
    write_json(tmp_path / 'localizations.json', content)
    maxima = record_maxima(monkeypatch, report)
    write_report(tmp_path, root)
    assert maxima == {DARK, BRIGHT}


def test_mmdet_s_inference_accepts_the_saved_configs(run_12_bit, squares_dataset):
    work_dir, image = run_12_bit[1], str(squares_dataset / 'val/00.png')
    config, model = str(work_dir / ROI_CUSTOM.name), str(work_dir / 'model.pth')
    expected = pytest.approx(Detector(model, 0, 'cpu')(image).boxes[0].tolist())
    detections = inference_detector(init_detector(config, model, 'random', 'cpu'), image)
    assert detections.pred_instances.bboxes[0].tolist() == expected
    for sources in ((config, model), (None, str(work_dir / 'epoch_2.pth'))):
        inferencer = DetInferencer(*sources, 'cpu', palette='random', show_progress=False)
        assert inferencer(image)['predictions'][0]['bboxes'][0] == expected
