import json
import shutil
from xml.etree import ElementTree

import cv2
import numpy as np
import pillow_heif
import pytest
import yaml
from commands import list_files, run_tool
from PIL import Image
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection
from toy import paint

from mmllocnet import InputError, export
from mmllocnet.apis import exporting
from mmllocnet.datasets import FolderTagDataset
from mmllocnet.utils.files import write_json, write_text
from mmllocnet.utils.images import walk_files

IMAGE = paint([[10, 5, 50, 25]], ['red'], (100, 50))
CLASSES = ['no', 'R&D: <猫>']


def write_source(root, names, **info):
    """Write ``run/detections.json``, with a strong and a weak box in each image of ``data/``."""
    for name in names:
        path = root / 'data' / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (pillow_heif.from_pillow(IMAGE) if path.suffix == '.heic' else IMAGE).save(path)
    boxes = [
        dict(category_id=2, bbox=[10, 5, 40, 20], score=0.9),
        dict(category_id=1, bbox=[90, 40, 20, 20], score=0.1),
    ]
    content = dict(
        info=dict(image_root='../data', **info),
        images=[dict(id=i, file_name=name, width=100, height=50) for i, name in enumerate(names)],
        categories=[dict(id=i + 1, name=name) for i, name in enumerate(CLASSES)],
        annotations=[
            dict(box, id=2 * i + j, image_id=i)
            for i in range(len(names))
            for j, box in enumerate(boxes)
        ],
    )
    write_json(root / 'run/detections.json', content)
    return root / 'run/detections.json'


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path, ['a/é.jpg', '../b.png'])


def test_pycocotools_reads_the_coco_export(source, tmp_path):
    assert export(source, tmp_path / 'out/coco', 'coco', score_thr=0.5) == 2
    coco = COCO(tmp_path / 'out/coco/annotations.json')
    assert [annotation['bbox'] for annotation in coco.imgToAnns[0]] == [[10, 5, 40, 20]]
    expected_info = dict(image_root='../../data', description='Boxes found by mmllocnet')
    assert coco.dataset['info'] == expected_info


def test_torchvision_reads_the_voc_export(source, tmp_path):
    export(source, tmp_path / 'out', 'voc')
    assert list_files(tmp_path / 'out') == ['__/b.xml', 'a/é.xml']
    root = ElementTree.parse(tmp_path / 'out/a/é.xml').getroot()
    annotation = VOCDetection.parse_voc_xml(root)['annotation']
    assert annotation['source'] == dict(annotation='mmllocnet')
    assert [(x['name'], *map(int, x['bndbox'].values())) for x in annotation['object']] == [
        (CLASSES[1], 11, 6, 50, 25),
        (CLASSES[0], 91, 41, 100, 50),
    ]


def test_the_yolo_export_is_a_complete_dataset_of_upright_images(tmp_path):
    names = ['x.jpg', 'x.png', 'images/x.heic', 'a/images/images/x.gif', 'rotated.jpg', 'cut.jpg']
    source, out, exif = write_source(tmp_path, names), tmp_path / 'out', Image.Exif()
    exif[0x0112] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / 'data/rotated.jpg', exif=exif)
    (tmp_path / 'data/cut.jpg').write_bytes((tmp_path / 'data/x.jpg').read_bytes()[:-2])
    export(source, out, 'yolo')
    assert yaml.safe_load((out / 'data.yaml').read_bytes()) == dict(
        generator='mmllocnet', train='train.txt', val='val.txt', names=dict(enumerate(CLASSES))
    )
    assert (out / 'classes.txt').read_bytes().decode().splitlines() == CLASSES
    assert (out / 'images/x.jpg').read_bytes() == (tmp_path / 'data/x.jpg').read_bytes()
    train, val = ((out / f'{split}.txt').read_text().splitlines() for split in ('train', 'val'))
    assert (len(train), len(val), len({*train, *val})) == (5, 1, 6)
    for name in train + val:
        pixels = cv2.imread(str(out / name), cv2.IMREAD_UNCHANGED)
        assert np.abs(pixels[..., ::-1] - np.asarray(IMAGE, int)).mean() < 4
        # Ultralytics' rule for the label's path.
        label_path = (out / '/labels/'.join(name.rsplit('/images/', 1))).with_suffix('.txt')
        assert label_path.read_text().splitlines() == [
            '1 0.300000 0.300000 0.400000 0.400000',
            '0 0.950000 0.900000 0.100000 0.200000',
        ]


def test_moved_or_resized_images_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    source = write_source(tmp_path, ['1.jpg'])
    arguments = 'export.py', source, '--format', 'yolo', '--out', tmp_path / 'out'
    shutil.copytree(tmp_path / 'data', tmp_path / 'moved')
    IMAGE.resize((50, 50)).save(tmp_path / 'data/1.jpg')
    assert '50x50 pixels, but its boxes are for 100x50' in run_tool(monkeypatch, *arguments)
    shutil.rmtree(tmp_path / 'data')
    assert '--image-root' in run_tool(monkeypatch, *arguments)
    assert not (tmp_path / 'out').exists()
    assert run_tool(monkeypatch, *arguments, '--image-root', tmp_path / 'moved') is None
    assert list_files(tmp_path / 'out/images') == ['1.jpg']


def test_a_source_without_an_image_root_gives_yolo_labels(source, tmp_path):
    write_json(source, {**json.loads(source.read_text()), 'info': {}})
    export(source, tmp_path / 'out', 'yolo')
    expected = ['classes.txt', 'data.yaml', 'labels/__/b.txt', 'labels/a/é.txt']
    assert list_files(tmp_path / 'out') == expected


def test_overwrite_replaces_an_earlier_export_and_nothing_else(tmp_path):
    out = tmp_path / 'out'
    export(write_source(tmp_path, ['1.jpg', '2.jpg', '3.jpg']), out, 'voc')
    for name in ('1.xml', '2.xml', '4.xml'):
        write_text(out / name, 'from the user')
    source = write_source(tmp_path, ['1.jpg'])
    with pytest.raises(InputError, match='1.xml is from an earlier export.*--overwrite'):
        export(source, out, 'voc')
    export(source, out, 'voc', overwrite=True)
    assert list_files(out) == ['1.xml', '2.xml', '4.xml']
    assert (out / '1.xml').read_text().startswith('<annotation>')
    with pytest.raises(InputError, match='not written by(?s:.*)4.xml'):
        export(write_source(tmp_path, ['4.jpg']), out, 'voc', overwrite=True)


@pytest.mark.parametrize('format', ['coco', 'voc', 'yolo'])
def test_an_export_is_data_only_as_a_data_root_of_its_own(tmp_path, format):
    source, data_root = write_source(tmp_path, ['a/1.jpg', 'b/2.jpg']), tmp_path / 'data'
    for out in (data_root / 'exported', data_root):
        export(source, out, format)
        assert list(walk_files(data_root)) == [data_root / 'a/1.jpg', data_root / 'b/2.jpg']
    export(source, data_root / 'exported', format, overwrite=True)
    assert len(list(walk_files(data_root / 'exported'))) == dict(coco=1, voc=2, yolo=8)[format]


def test_a_corrected_export_is_walked_entirely(tmp_path):
    export(write_source(tmp_path, ['1.jpg', '2.jpg']), tmp_path / 'data', 'voc')
    write_text(tmp_path / 'data/1.xml', 'from the user')
    assert [x.name for x in walk_files(tmp_path / 'data')] == ['1.jpg', '1.xml', '2.jpg', '2.xml']


def test_an_incomplete_source_is_reported(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(exporting, 'print_log', lambda text, *_: messages.append(text))
    export(write_source(tmp_path, ['1.jpg'], complete=False, input_image_count=9), tmp_path, 'coco')
    assert 'interrupted after 1 of 9 images' in messages[0]


@pytest.mark.parametrize(
    'key, field, value',
    [('images', 'width', 0), ('images', 'id', 1), ('annotations', 'bbox', [0, 0, float('nan'), 1])],
)
def test_an_invalid_source_is_named(source, tmp_path, key, field, value):
    content = json.loads(source.read_text())
    content[key][0][field] = value
    write_json(source, content)
    with pytest.raises(InputError, match='detections.json: not a COCO file of boxes'):
        export(source, tmp_path / 'out', 'yolo')


@pytest.mark.parametrize('format', ['coco', 'voc', 'yolo'])
def test_an_export_reads_back_as_tags_without_ground_truth(tmp_path, format):
    out = tmp_path / 'out'
    export(write_source(tmp_path, ['a/1.jpg', 'b/2.jpg']), out, format, score_thr=0.5)
    if format != 'yolo':
        shutil.copytree(tmp_path / 'data', out, dirs_exist_ok=True)
    dataset = FolderTagDataset(data_root=out, test_mode=True)
    info = dataset.get_data_info(0)
    assert [dataset.metainfo['classes'][tag] for tag in info['tags']] == [CLASSES[1]]
    assert 'instances' not in info
