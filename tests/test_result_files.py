"""The files of ``--results-dir``, and mmdet's analysis scripts."""

import ast
import pickle
import tarfile

import numpy as np
import pytest
import torch
from commands import list_files, run_tool
from PIL import Image
from toy import CUSTOM, make_toy_config, paint

from mmllocnet import InputError, evaluate
from mmllocnet.apis.mmdet_tools import count_complexity, run_mmdet_tool
from mmllocnet.datasets import VOCTagDataset
from mmllocnet.evaluation.submission import encode_submission
from mmllocnet.ops import iou

NAMES = ['2008_000001', '2008_000004']
OBJECT = (
    '<object><name>{}</name><difficult>{}</difficult>'
    '<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object>'
)


def write_voc(root, year, split, objects_by_name):
    """Two images of a green square, and an XML file for each key of ``objects_by_name``."""
    directory = root / f'VOC{year}'
    for name in ('ImageSets/Main', 'JPEGImages', 'Annotations'):
        (directory / name).mkdir(parents=True)
    (directory / f'ImageSets/Main/{split}.txt').write_text('\n'.join(NAMES))
    for name in NAMES:
        paint([[40, 20, 85, 65]], ['green']).save(directory / f'JPEGImages/{name}.jpg', quality=100)
    for name, objects in objects_by_name.items():
        text = ''.join(OBJECT.format(*x) for x in objects)
        (directory / f'Annotations/{name}.xml').write_text(f'<annotation>{text}</annotation>')


def test_a_submission_has_a_line_for_each_detection_in_voc_s_coordinates():
    boxes = np.array([[0, 0, 500, 375], [9.5, 19, 30, 40], [1, 1, 2, 2]])
    predictions = {NAMES[0]: (boxes, np.array([1, 1, 2]), np.array([0.5, 1.25e-12, 0.1]))}
    files = encode_submission(predictions, {0: 'a.txt', 1: 'b.txt'})
    assert files['a.txt'] == b''
    assert files['b.txt'].decode().splitlines() == [
        '2008_000001 0.5 1.00 1.00 500.00 375.00',
        '2008_000001 1.25e-12 10.50 20.00 30.00 40.00',
    ]


def test_voc_2012_test_gives_the_server_s_files_without_annotations(trained_run, tmp_path):
    # As in the real archive, some images have an XML file for another task.
    write_voc(tmp_path, 2012, 'test', {NAMES[0]: [('person', 0)]})
    state = torch.load(trained_run[0] / 'model.pth')
    state['meta']['dataset_meta']['classes'] = ('bird', 'cat', 'dog')
    torch.save(state, checkpoint := tmp_path / 'model.pth')
    cfg, results_directory = make_toy_config(tmp_path, tmp_path / 'run'), tmp_path / 'results'
    for loader, split in ((cfg.train_dataloader, 'trainval'), (cfg.test_dataloader, 'test')):
        loader.dataset.pop('held_out', None)
        loader.dataset.update(type='VOCTagDataset', year=2012, splits=split)

    with pytest.raises(InputError, match=f'{NAMES[0]}.jpg has none.*--results-dir'):
        evaluate(cfg, checkpoint, ['test'])
    assert evaluate(cfg, checkpoint, ['test'], results_dir=results_directory) == {'test': {}}
    names = [f'results/VOC2012/Main/comp4_det_test_{x}.txt' for x in ('bird', 'cat', 'dog')]
    assert list_files(results_directory) == ['predictions.pkl', *names, 'submission.tar.gz']
    with tarfile.open(results_directory / 'submission.tar.gz') as archive:
        contents = {x.name: archive.extractfile(x).read() for x in archive}
    assert contents == {name: (results_directory / name).read_bytes() for name in names}
    rows = [line.split() for line in contents[names[1]].decode().splitlines()]
    assert sorted({row[0] for row in rows}) == NAMES
    top_box = torch.tensor([list(map(float, rows[0][2:]))])
    assert iou(top_box, torch.tensor([[41.0, 21, 85, 65]])) > 0.5

    (results_directory / names[0]).write_text('edited')
    with pytest.raises(InputError, match='comp4_det_test_bird.txt'):
        evaluate(cfg, checkpoint, ['test'], results_dir=results_directory)


@pytest.mark.parametrize(
    'year, split, test_mode', [(2007, 'test', True), (2012, 'val', True), (2012, 'test', False)]
)
def test_any_other_missing_annotation_is_an_error(tmp_path, year, split, test_mode):
    write_voc(tmp_path, year, split, {})
    with pytest.raises(InputError, match=f'{NAMES[0]}.xml'):
        VOCTagDataset(year, split, data_root=tmp_path, test_mode=test_mode)


@pytest.mark.parametrize('difficult_tags, expected', [(True, [7, 11]), (False, [7])])
def test_difficult_objects_can_be_left_out_of_the_training_tags(tmp_path, difficult_tags, expected):
    write_voc(tmp_path, 2007, 'train', dict.fromkeys(NAMES, [('cat', 0), ('cat', 1), ('dog', 1)]))
    dataset = VOCTagDataset(data_root=tmp_path, difficult_tags=difficult_tags)
    assert dataset[0]['tags'] == expected and 'instances' not in dataset[0]
    assert dataset.get_data_info(0)['tags'] == [7, 11]


@pytest.fixture(scope='module')
def tested_run(trained_run, squares_dataset, tmp_path_factory):
    """A config with two test images, their ``predictions.pkl``, and their metrics."""
    directory = tmp_path_factory.mktemp('tested')
    cfg = make_toy_config(squares_dataset, directory, test_dataloader__dataset__indices=2)
    metrics = evaluate(cfg, trained_run[0] / 'model.pth', ['test'], results_dir=directory / 'out')
    return cfg, str(directory / 'out/predictions.pkl'), metrics['test']


def test_eval_metric_reproduces_the_metrics(tested_run, monkeypatch, capsys):
    cfg, predictions_path, metrics = tested_run
    arguments = CUSTOM, 'eval_metric', '--data-root', cfg.data_root, predictions_path
    assert run_tool(monkeypatch, 'run_mmdet_tool.py', *arguments) is None
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1]) == metrics
    assert metrics['voc/mAP'] > 50


def test_analyze_results_ranks_the_images(tested_run, tmp_path):
    cfg, predictions_path, _ = tested_run
    with open(predictions_path, 'rb') as file:
        results = pickle.load(file)
    results[0]['pred_instances']['bboxes'] += 500
    (tmp_path / 'edited.pkl').write_bytes(pickle.dumps(results))
    run_mmdet_tool(cfg, 'analyze_results', [str(tmp_path / 'edited.pkl'), str(tmp_path / 'out')])
    assert list_files(tmp_path / 'out/bad') == ['00_0.0.png']
    assert list_files(tmp_path / 'out/good')[0].startswith('01_')


def test_browse_dataset_draws_the_boxes_on_the_augmented_image(
    squares_dataset, tmp_path, monkeypatch
):
    cfg, calls = (
        make_toy_config(squares_dataset, tmp_path, train_dataloader__dataset__indices=1),
        [],
    )
    cfg.train_dataloader.dataset.pipeline[1:2] = [
        dict(type='Resize', scale_factor=2.0),
        dict(type='RandomFlip', prob=1.0),
    ]
    monkeypatch.setattr(
        'mmdet.visualization.DetLocalVisualizer.draw_bboxes',
        lambda self, boxes, **_: calls.append((self.get_image(), boxes)),
    )
    run_mmdet_tool(cfg, 'browse_dataset', ['--not-show', '--output-dir', str(tmp_path / 'out')])
    ((image, boxes),) = calls
    rows, columns = np.nonzero(image[..., 2] > 175)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(boxes, [expected], atol=1)
    with Image.open(tmp_path / 'out/00.png') as drawing:
        assert drawing.size == (256, 192)


def test_get_flops_counts_the_backbone_and_the_head(squares_dataset, tmp_path, capsys):
    cfg = make_toy_config(squares_dataset, tmp_path, train_cfg__round_epochs=[])
    cfg.model = dict(
        type='MLLocNet',
        backbone=dict(type='ColourBackbone'),
        encoder=dict(type='RegionEncoder', roi_extractor=dict(type='RoIMaxPooler'), fc_channels=[]),
        head=dict(type='WSDDNHead'),
    )
    generator = dict(type='SelectiveSearch', max_boxes=1)
    cfg.test_dataloader.dataset.pipeline[1] = dict(type='GenerateProposals', generator=generator)
    run_mmdet_tool(cfg, 'get_flops', ['--num-images', '1'])
    # Three 1x1 convolutions on 12 x 16 cells, and two streams of three classes on two regions.
    expected = 3 * (12 * 16 * 3 * 32) + 2 * 3 * 2 * (49 * 32)
    assert f'Flops: {expected / 1000:.3f}K' in capsys.readouterr().out


def test_attention_counts_as_two_matrix_products():
    class Attention(torch.nn.Module):
        def set_phase(self, phase):
            self.length = 10 * phase

        def forward(self, inputs, mode):
            tokens = inputs[:, :, : self.length]
            return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)

    complexity = count_complexity(Attention(), inputs=torch.ones(1, 3, 30, 8), phase=2)
    assert complexity['flops'] == 2 * 3 * 20 * 20 * 8
