import json
import shutil

import pytest
import torch
from mmdet.datasets import CocoDataset
from torch.testing import assert_close
from toy import COLOURS, make_toy_config

from mmllocnet import InputError, evaluate, train
from mmllocnet.apis.config import build_runner, set_classes
from mmllocnet.datasets import RepeatingSampler
from mmllocnet.engine.checkpoints import read_checkpoint
from mmllocnet.models import WSDDNHead


def assert_same_result(first, second):
    weights = [read_checkpoint(run / 'model.pth')['state_dict'] for run in (first, second)]
    assert_close(*weights, atol=0, rtol=0)
    files = [json.loads((run / 'localizations.json').read_text()) for run in (first, second)]
    assert files[0]['annotations'] == files[1]['annotations']


def test_a_small_run_learns_to_localise_and_to_detect(trained_run):
    _, metrics = trained_run
    assert list(metrics['stages']) == ['phase one', 'mining', 'round 1', 'round 2']
    assert metrics['stages']['round 2']['CorLoc'] > 85
    assert metrics['stages']['round 2']['agreement'] > 0.6
    assert metrics['test']['voc/mAP'] > 85


def test_localizations_open_as_a_coco_dataset(trained_run, squares_dataset):
    dataset = CocoDataset(
        data_root=str(squares_dataset),
        ann_file=str(trained_run[0] / 'localizations.json'),
        metainfo=dict(classes=list(COLOURS)),
        data_prefix=dict(img=''),
    )
    info = dataset.get_data_info(1)
    assert len(dataset) == 25 and info['img_path'] == str(squares_dataset / 'train/01.png')
    assert (info['height'], info['width']) == (96, 128) and len(info['instances']) >= 2


def test_scrambling_the_true_boxes_changes_nothing(trained_run, squares_dataset, tmp_path):
    root = shutil.copytree(squares_dataset, tmp_path / 'data')
    content = json.loads((root / 'train.json').read_text())
    for index, annotation in enumerate(content['annotations']):
        annotation.update(bbox=[index, 1, 2, 3], area=6, iscrowd=index % 2)
    (root / 'train.json').write_text(json.dumps(content))
    metrics = train(make_toy_config(root, tmp_path / 'run'))
    assert metrics['stages']['round 2']['CorLoc'] == 0
    assert_same_result(trained_run[0], tmp_path / 'run')


@pytest.mark.parametrize('epoch', [1, 2, 3, 5], ids=['phase one', 'boundary', 'mid-round', 'end'])
def test_a_resumed_run_ends_as_an_uninterrupted_one(trained_run, squares_dataset, tmp_path, epoch):
    shutil.copy(trained_run[0] / f'epoch_{epoch}.pth', tmp_path)
    moved = shutil.copytree(squares_dataset, tmp_path / 'moved')
    assert train(make_toy_config(moved, tmp_path), resume=True) == trained_run[1]
    assert_same_result(trained_run[0], tmp_path)


@pytest.mark.parametrize(
    'old, new, cause',
    [
        ('"red"', '"rose"', 'classes have changed'),
        ('"category_id": 1', '"category_id": 2', 'tags have changed'),
    ],
)
def test_resuming_on_changed_data_is_refused(
    trained_run, squares_dataset, tmp_path, old, new, cause
):
    root = shutil.copytree(squares_dataset, tmp_path / 'data')
    (root / 'train.json').write_text((root / 'train.json').read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        train(make_toy_config(root, tmp_path), resume=str(trained_run[0] / 'epoch_1.pth'))


@pytest.mark.parametrize(
    'name, resume, advice',
    [
        ('model.pth', False, 'finished model'),
        ('model.pth', True, 'finished model'),
        ('model.pth', 'elsewhere/epoch_1.pth', 'finished model'),
        ('epoch_9.pth', False, '--resume'),
    ],
)
def test_another_run_is_not_overwritten_unasked(squares_dataset, tmp_path, name, resume, advice):
    (tmp_path / name).write_text('precious')
    with pytest.raises(InputError, match=advice):
        train(make_toy_config(squares_dataset, tmp_path), resume=resume)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['precious']


def test_overwriting_leaves_no_checkpoint_of_the_old_run(squares_dataset, tmp_path):
    (tmp_path / 'epoch_9.pth').touch()
    train(make_toy_config(squares_dataset, tmp_path, train_cfg__round_epochs=[]), overwrite=True)
    assert len(list(tmp_path.glob('*/vis_data/scalars.json'))) == 1
    assert sorted(path.name for path in tmp_path.glob('*.pth')) == [
        'epoch_1.pth',
        'epoch_2.pth',
        'model.pth',
    ]


def test_a_non_finite_loss_stops_the_run_and_names_the_images(
    squares_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(WSDDNHead, 'loss', lambda self, x, *_: dict(loss_tags=x.sum() * torch.nan))
    with pytest.raises(InputError, match=r'(?s)loss is nan.*train/\d\d.png'):
        train(make_toy_config(squares_dataset, tmp_path))
    assert not list(tmp_path.glob('*.pth'))


def test_bad_photos_stop_the_run_before_it_starts(squares_dataset, tmp_path):
    root = shutil.copytree(squares_dataset, tmp_path / 'data')
    (root / 'train/03.png').unlink()
    (root / 'val/04.png').write_text('junk')
    with pytest.raises(InputError, match='(?s)03.png: no such file.*04.png: not a'):
        train(make_toy_config(root, tmp_path / 'run'))
    assert not (tmp_path / 'run').exists()


def test_each_view_draws_its_own_batches_and_learns_its_own_instances(
    trained_run, squares_dataset, tmp_path
):
    cfg = make_toy_config(squares_dataset, tmp_path, train_cfg__weighted_loss=False)
    set_classes(cfg, list(COLOURS))
    loop = build_runner(cfg).train_loop
    loop.load_state_dict(read_checkpoint(trained_run[0] / 'epoch_5.pth')['co_training'])
    samples = [sample for batch in loop._iter_view_batches() for sample in batch['data_samples']]
    orders = [tuple(x.img_path for x in samples if x.view == view) for view in range(3)]
    assert len(set(orders)) == 3 and all(
        sorted(order)[::2] == [x['img_path'] for x in loop.scorer.infos] for order in orders
    )
    for sample in samples:
        expected = loop.pseudo_labeler.get_labels(sample.img_path, sample.view)
        assert torch.equal(sample.gt_instances.bboxes, expected.bboxes)
        assert (sample.gt_instances.scores == 1).all()


def test_one_class_with_negatives_and_no_boxes(squares_dataset, tmp_path):
    content = json.loads((squares_dataset / 'train.json').read_text())
    reds = {
        box['image_id']: box['bbox'] for box in content['annotations'] if box['category_id'] == 3
    }
    root = shutil.copytree(squares_dataset / 'train', tmp_path / 'data/train').parent
    rows = [f'{x["file_name"]},{"<b>red" * (x["id"] in reds)}' for x in content['images']]
    (root / 'tags.csv').write_text('\n'.join(['image,tags', *rows]))
    assert train(make_toy_config(root, tmp_path / 'run'))['test'] == {}

    found = json.loads((tmp_path / 'run/localizations.json').read_text())['annotations']
    tops = {box['image_id']: box['bbox'] for box in reversed(found)}
    assert tops.keys() == reds.keys()
    assert sum(tops[key] == pytest.approx(reds[key], abs=10) for key in reds) >= 0.8 * len(reds)
    report = (tmp_path / 'run/report.html').read_text()
    assert '&lt;b&gt;red' in report and '<b>red' not in report and 'CorLoc' not in report
    assert report.count('<img') == report.count('src="data:image/jpeg') == 16


@pytest.mark.parametrize('tta', [False, True])
def test_evaluation_gives_corloc_and_ap_by_class(trained_run, squares_dataset, tmp_path, tta):
    work_dir, expected = trained_run
    metrics = evaluate(
        make_toy_config(squares_dataset, tmp_path),
        work_dir / 'model.pth',
        tta=tta,
        show_dir=tmp_path / 'shown',
    )
    assert len(list((tmp_path / 'shown').rglob('*.jpg'))) == 25 + 11
    if tta:
        assert metrics['train']['voc/CorLoc'] > 85 and metrics['test']['voc/mAP'] > 85
    else:
        assert metrics['test'] == expected['test']
        assert metrics['train']['voc/CorLoc'] == pytest.approx(
            expected['stages']['round 2']['CorLoc']
        )


def test_weights_of_another_model_are_an_error(trained_run, squares_dataset, tmp_path):
    with pytest.raises(InputError, match='model.pth does not fit'):
        evaluate(
            make_toy_config(squares_dataset, tmp_path, model__neck__out_channels=8),
            trained_run[0] / 'model.pth',
        )


def test_a_small_dataset_is_repeated_evenly():
    assert sorted(RepeatingSampler(range(3), min_samples=9, seed=0)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert sorted(RepeatingSampler(range(5), min_samples=2, seed=0)) == [0, 1, 2, 3, 4]


def test_accumulated_gradients_are_spent_within_their_epoch(squares_dataset, tmp_path):
    options = dict(train_dataloader__batch_size=1, optim_wrapper__accumulative_counts=8)
    train(make_toy_config(squares_dataset, tmp_path, train_cfg__round_epochs=[], **options))
    # Each epoch of 50 images is six steps of eight, and one of two.
    state = read_checkpoint(tmp_path / 'epoch_2.pth')['optimizer']['state']
    assert {int(x['step']) for x in state.values()} == {14}


@pytest.mark.parametrize('update_buffers', [False, True])
def test_ema_weights_of_phase_two_reach_checkpoints_and_the_model(
    squares_dataset, tmp_path, update_buffers
):
    hook = dict(type='EMAHook', momentum=0.1, update_buffers=update_buffers)
    metrics = train(make_toy_config(squares_dataset, tmp_path, custom_hooks=[hook]))
    checkpoint, model = (read_checkpoint(tmp_path / name) for name in ('epoch_5.pth', 'model.pth'))
    # A checkpoint's state_dict is the average, and its ema_state_dict the raw weights.
    assert_close(model['state_dict'], dict(checkpoint['state_dict']), atol=0, rtol=0)
    name = 'view_branches.0.head.classifier.weight'
    assert not torch.equal(
        model['state_dict'][name], checkpoint['ema_state_dict'][f'module.{name}']
    )
    assert model['state_dict']['phase'] == 2 and metrics['test']['voc/mAP'] > 85


def test_a_flip_in_the_training_pipeline_does_not_mislead_mining(
    trained_run, squares_dataset, tmp_path
):
    options = dict(default_hooks__cache__features=False, train_cfg__round_epochs=[1])
    cfg = make_toy_config(squares_dataset, tmp_path, **options)
    cfg.train_dataloader.dataset.pipeline.insert(2, dict(type='RandomFlip', prob=0.5))
    assert (
        train(cfg)['stages']['mining']['CorLoc'] > trained_run[1]['stages']['mining']['CorLoc'] - 8
    )
