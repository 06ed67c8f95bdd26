"""auto_resolution chooses a factor for num_patches, and every consumer applies it exactly once."""

import shutil

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from torch.testing import assert_close
from toy import COLOURS, CUSTOM, make_dense_toy_config, paint

from mmllocnet import Detector, evaluate, load_config, train
from mmllocnet.apis.config import build_dataset, set_classes
from mmllocnet.apis.resolution import find_resize_steps, select_resolution_factor
from mmllocnet.datasets import PackTagInputs, build_pipeline
from mmllocnet.engine.checkpoints import read_checkpoint
from mmllocnet.utils.coco import CocoFile

# The inputs of a 4:3 image at twice the toy's 192 and 300 patches of 8 pixels.
INPUT_SHAPE, LARGE_TTA_SHAPE = (17 * 8, 23 * 8), (21 * 8, 29 * 8)


def make_dataset(root, object_cells, cell_pixels=20):
    """Images of 12 by 16 cells, each with one square."""
    rng = np.random.default_rng(0)
    for split, image_count in dict(train=6, val=3).items():
        coco = CocoFile(list(COLOURS), is_ground_truth=True)
        (root / split).mkdir()
        for index in range(image_count):
            corner = rng.integers(1, 11 - object_cells, 2)
            box = (cell_pixels * np.concatenate([corner, corner + object_cells])).tolist()
            image = paint([box], [list(COLOURS)[index % 3]], (16 * cell_pixels, 12 * cell_pixels))
            image.save(root / split / f'{index}.png')
            labels = np.array([index % 3])
            coco.add(f'{split}/{index}.png', image.size[::-1], [box], labels, np.ones(1))
        coco.write(root / f'{split}.json')
    return root


def make_config(root, work_dir, max_patches=2 * 192):
    options = dict(train_cfg__round_epochs=[1], train_dataloader__sampler__min_samples=6)
    cfg = make_dense_toy_config(root, work_dir, **options)
    cfg.auto_resolution = dict(object_cells=6, max_patches=max_patches)
    return cfg


def list_patch_counts(config):
    return [step['num_patches'] for step in find_resize_steps(config)]


@pytest.fixture(scope='module')
def small_object_run(tmp_path_factory):
    """The data root and the work dir of a run that doubles num_patches."""
    root, work_dir = (
        make_dataset(tmp_path_factory.mktemp('data'), 2),
        tmp_path_factory.mktemp('run'),
    )
    train(make_config(root, work_dir))
    return root, work_dir


@pytest.fixture
def input_shapes(monkeypatch):
    """The set of the shapes of all inputs that a pipeline has produced."""
    shapes, transform = set(), PackTagInputs.transform

    def record_shape(self, results):
        shapes.add(tuple(results['img_shape']))
        return transform(self, results)

    monkeypatch.setattr(PackTagInputs, 'transform', record_shape)
    return shapes


@pytest.mark.parametrize(
    'object_cells, cell_pixels, max_patches, expected',
    [(3, 40, 9999, 4), (7, 40, 9999, 1), (2, 16, 9999, 3), (2, 40, 500, 2), (2, 8, 9999, 1)],
    ids=['small objects', 'large objects', 'pixel limit', 'max_patches', 'small images'],
)
def test_the_factor_makes_objects_six_cells_wide_within_the_limits(
    tmp_path, object_cells, cell_pixels, max_patches, expected
):
    cfg = make_config(make_dataset(tmp_path, object_cells, cell_pixels), tmp_path, max_patches)
    set_classes(cfg, list(COLOURS))
    dataset = build_dataset(cfg.train_dataloader)
    assert select_resolution_factor(cfg, dataset, torch.device('cpu')) == expected
    assert list_patch_counts(cfg.train_dataloader) == [192]


def test_the_model_file_and_the_dumped_config_have_the_factor(small_object_run):
    recipe = read_checkpoint(small_object_run[1] / 'model.pth')['recipe']
    assert recipe['resolution_factor'] == 2
    assert list_patch_counts(recipe['pipeline']) == [384]
    assert list_patch_counts(recipe['tta_pipeline']) == [384, 600]
    cfg = load_config(small_object_run[1] / CUSTOM.name)
    assert cfg.auto_resolution is None
    sections = [cfg.train_dataloader, cfg.test_dataloader, cfg.tta_pipeline]
    assert list_patch_counts(sections) == [384, 384, 384, 600]


@pytest.mark.parametrize('tta', [False, True])
def test_the_detector_uses_the_trained_resolution(small_object_run, input_shapes, tta):
    root, work_dir = small_object_run
    Detector(work_dir / 'model.pth', device='cpu', tta=tta)(root / 'val/0.png')
    assert input_shapes == ({INPUT_SHAPE, LARGE_TTA_SHAPE} if tta else {INPUT_SHAPE})


@pytest.mark.parametrize(
    'is_dumped, checkpoint_name',
    [(False, 'model.pth'), (True, 'epoch_2.pth')],
)
def test_evaluation_uses_the_trained_resolution(
    small_object_run, input_shapes, tmp_path, is_dumped, checkpoint_name
):
    root, work_dir = small_object_run
    dumped_cfg = load_config(work_dir / CUSTOM.name, work_dir=tmp_path)
    evaluate(dumped_cfg if is_dumped else make_config(root, tmp_path), work_dir / checkpoint_name)
    assert input_shapes == {INPUT_SHAPE}


@pytest.mark.parametrize('config_kind', ['same options', 'dumped', 'fixed resolution'])
def test_a_resumed_run_keeps_the_resolution(small_object_run, tmp_path, config_kind):
    root, work_dir = small_object_run
    shutil.copy(work_dir / 'epoch_1.pth', tmp_path)
    cfg = {
        'same options': lambda: make_config(root, tmp_path),
        'dumped': lambda: load_config(work_dir / CUSTOM.name, root, tmp_path),
        'fixed resolution': lambda: load_config(CUSTOM, root, tmp_path, dict(auto_resolution=None)),
    }[config_kind]()
    cfg.device = 'cpu'
    train(cfg, resume=True)
    model, expected = (read_checkpoint(x / 'model.pth') for x in (tmp_path, work_dir))
    assert model['recipe'] == expected['recipe']
    assert_close(model['state_dict'], expected['state_dict'], atol=0, rtol=0)


def test_tta_loads_enough_pixels_for_its_largest_scale():
    resizes = [dict(type='ResizeToPatches', num_patches=x, patch_size=100) for x in (100, 900)]
    load, _ = build_pipeline(
        [dict(type='LoadImageFromFile'), dict(type='TestTimeAug', transforms=[resizes])]
    )
    results = Compose([load])(dict(img=np.zeros((3000, 3000, 3), np.uint8)))
    assert results['img'].shape[:2] == (3000, 3000)
