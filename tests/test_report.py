"""The report is generated from files alone."""

import base64
import io
import json
import re

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from mmllocnet import InputError
from mmllocnet.apis import report, write_report
from mmllocnet.utils.coco import CocoFile


def write_run(root, classes, scores):
    """A run in which each class has one box in each of `scores[label]` images."""
    (root / 'data').mkdir()
    Image.new('RGB', (200, 100)).save(root / 'data/black.png')
    coco = CocoFile(classes)
    for label, class_scores in enumerate(scores):
        for score in class_scores:
            coco.add('black.png', (100, 200), [[20, 30, 120, 90]], np.array([label]), [score])
    coco.info['image_root'] = '../data'
    coco.write(root / 'run/localizations.json')
    metrics = dict(stages={'phase one': dict(loss=0.5)}, train={}, test={'voc/mAP': 12.34})
    (root / 'run/metrics.json').write_text(json.dumps(metrics))
    return root / 'run'


def decode_thumbnails(page):
    payloads = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(x))).convert('L')) for x in payloads]


def test_examples_are_ranked_and_show_their_boxes_and_heatmaps(tmp_path):
    work_dir = write_run(tmp_path, ['<b>cat', 'unused'], [[0.5, 0.9, 0.1, 0.7], []])
    heatmaps = np.zeros((1, 32, 32), np.uint8)
    heatmaps[0, :16, 16:] = 255
    arrays = dict(heatmaps=heatmaps, image_ids=np.array([2]), category_ids=np.array([1]))
    safetensors.numpy.save_file(arrays, work_dir / 'heatmaps.safetensors')

    page = write_report(work_dir).read_text()
    assert re.findall(r'<figcaption><b>(.*?)</b>', page) == ['0.90', '0.70', '0.10', '0.50']
    assert 'held-out' in page and 'mAP 12.3' in page
    assert '&lt;b&gt;cat' in page and '<b>cat' not in page
    boxes, heatmap, *others = decode_thumbnails(page)
    assert len(others) == 3
    assert boxes[60, 119] > 80 and boxes[89, 70] > 80 and boxes[60, 70] < 10
    assert heatmap[25, 150] > 120 and max(heatmap[25, 50], heatmap[75, 150]) < 10


def test_many_classes_are_all_listed_but_only_the_extremes_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(report, 'MAX_EXAMPLES', 8)
    classes = [f'class {label}' for label in range(2000)]
    work_dir = write_run(tmp_path, classes, [[label / 2000] * 3 for label in range(2000)])
    page = write_report(work_dir).read_text()
    assert page.count('<img') == 8 and page.count('<tr><td>') == 2000 + 1
    assert re.findall(r'<h2 id.*?>class (\d+)', page) == ['0', '1', '1998', '1999']


def test_moved_images_need_the_data_root(tmp_path):
    work_dir = write_run(tmp_path, ['cat'], [[0.5]])
    expected = write_report(work_dir).read_text()
    moved = (tmp_path / 'data').rename(tmp_path / 'moved')
    with pytest.raises(InputError, match='black.png.*--data-root'):
        write_report(work_dir)
    assert write_report(work_dir, moved).read_text() == expected


@pytest.mark.parametrize(
    'name, message',
    [
        ('report.html', 'not replaced'),
        ('metrics.json', 'not as training writes'),
        ('localizations.json', 'not as training writes'),
        ('heatmaps.safetensors', 'not as training writes'),
    ],
)
def test_a_foreign_file_is_refused_and_kept(tmp_path, name, message):
    work_dir = write_run(tmp_path, ['cat'], [[0.5]])
    (work_dir / name).write_text('[1]')
    with pytest.raises(InputError, match=message):
        write_report(work_dir)
    assert (work_dir / name).read_text() == '[1]'
