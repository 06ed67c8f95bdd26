import io
import os
import shutil

import numpy as np
import pytest
import torch
from commands import run_tool
from PIL import Image, ImageSequence
from pycocotools.coco import COCO
from toy import CUSTOM, make_toy_config, paint

from mmllocnet import Detector, InputError
from mmllocnet.apis.data_check import check_data

BOX = [160, 80, 340, 260]
IMAGE = paint([BOX], ['green'], (512, 384))


@pytest.fixture(scope='module')
def detector(trained_run, tmp_path_factory):
    return Detector(shutil.copy(trained_run[0] / 'model.pth', tmp_path_factory.mktemp('moved')))


def test_a_file_and_its_array_give_the_same_box_in_original_pixels(detector, tmp_path):
    IMAGE.save(tmp_path / 'a.png')
    from_file, from_array = detector(tmp_path / 'a.png'), detector(np.asarray(IMAGE)[..., ::-1])
    assert from_file.names[0] == 'green' and from_file.shape == (384, 512)
    assert from_file.boxes[0] == pytest.approx(BOX, abs=36)
    assert np.array_equal(from_file.boxes, from_array.boxes)
    assert from_array.draw().size == IMAGE.size


@pytest.mark.parametrize('mode', ['RGB', 'RGBA', 'P', 'L', '1', 'CMYK', 'I;16', 'I;16B'])
def test_a_pillow_image_gives_the_detections_of_its_file(detector, tmp_path, mode):
    image, exif = IMAGE.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    if mode.startswith('I;16'):
        samples = np.asarray(image)[..., 1].astype(np.uint16) * 15
        image = Image.fromarray(samples.astype('>u2' if mode == 'I;16B' else '<u2'))
    else:
        image = image.convert(mode)
    path = tmp_path / ('a.tif' if mode in ('CMYK', 'I;16B') else 'a.png')
    image.save(path, exif=exif, compression='tiff_lzw')
    with Image.open(path) as image:
        actual, expected = detector(image), detector(path)
    assert actual.shape == (384, 512) and np.array_equal(actual.boxes, expected.boxes)
    assert actual.draw().tobytes() == expected.draw().tobytes()


def test_streaming_reads_a_pillow_image_before_its_iterator_advances(detector, tmp_path):
    red_image = paint([BOX], ['red'], IMAGE.size)
    IMAGE.save(tmp_path / 'a.tif', save_all=True, append_images=[red_image, IMAGE])
    with Image.open(tmp_path / 'a.tif') as image:
        results = list(detector.stream(ImageSequence.Iterator(image)))
    assert [result.names[0] for result in results] == ['green', 'red', 'green']
    assert [result.names[0] for result in detector.stream(red_image)] == ['red']


def test_an_invalid_pillow_image_gives_its_cause(detector):
    buffer = io.BytesIO()
    IMAGE.save(buffer, 'PNG')
    truncated_image = Image.open(io.BytesIO(buffer.getvalue()[:200]))
    images = [truncated_image, Image.new('F', (8, 8)), Image.new('RGB', (0, 8)), IMAGE]
    *failures, success = detector.stream(images)
    for result, cause in zip(failures, ['truncated', 'mode F', '0x8'], strict=True):
        assert cause in result.error
    assert success.names[0] == 'green'


def test_the_settings_hash_follows_the_model_and_the_settings(trained_run, detector, tmp_path):
    path = trained_run[0] / 'model.pth'
    assert Detector(path).compute_settings_hash() == detector.compute_settings_hash()
    variants = [detector, Detector(path, score_thr=0.9), Detector(path, tta=True), Detector(path)]
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)).save(tmp_path / 'a.png')
    variants[-1].fit_bit_depth([tmp_path / 'a.png'])
    for change_state in (
        lambda state: max(state['state_dict'].values(), key=torch.numel).add_(1),
        lambda state: state['meta']['dataset_meta'].update(classes=('a', 'b', 'c')),
        lambda state: state['recipe']['model']['test_cfg'].update(max_per_img=1),
    ):
        change_state(state := torch.load(path, weights_only=True))
        torch.save(state, changed_path := tmp_path / f'{len(variants)}.pth')
        variants.append(Detector(changed_path))
    assert len({variant.compute_settings_hash() for variant in variants}) == len(variants)


def test_an_image_with_none_of_the_classes_gets_no_box(detector):
    assert detector(np.asarray(paint([], []))).names == []


def test_streaming_is_lazy_and_continues_after_an_unreadable_image(detector):
    def sources():
        yield np.zeros((4, 4), np.float32)
        while True:
            yield np.asarray(IMAGE)

    results = detector.stream(sources())
    assert 'uint8' in next(results).error
    assert next(results).names[0] == 'green'


def test_detect_reports_a_broken_file_and_keeps_the_rest(trained_run, tmp_path, monkeypatch):
    for name in ('a/1.png', 'b/1.png', 'b/1.jpg'):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        IMAGE.save(tmp_path / name)
    (tmp_path / 'a/0.jpg').write_text('junk')
    out = tmp_path / 'out'
    for _ in range(2):
        assert '0.jpg: not a' in run_tool(
            monkeypatch, 'detect.py', trained_run[0] / 'model.pth', tmp_path, '--out', out
        )
        coco = COCO(out / 'detections.json')
        assert [x['file_name'] for x in coco.imgs.values()] == ['a/1.png', 'b/1.jpg', 'b/1.png']
        assert len(coco.imgToAnns) == len(list(out.rglob('*.jpg'))) == 3


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize('route', ['pickle', 'recipe'])
def test_a_checkpoint_cannot_run_code(trained_run, tmp_path, route):
    state, marker = (
        torch.load(trained_run[0] / 'model.pth', weights_only=True),
        str(tmp_path / 'ran'),
    )
    if route == 'pickle':
        state['extra'] = Payload(marker)
    else:
        state['recipe']['model']['backbone'] = dict(type='os.makedirs', name=marker)
    torch.save(state, tmp_path / 'model.pth')
    with pytest.raises(InputError, match='refused|not registered'):
        Detector(tmp_path / 'model.pth')
    assert not os.path.exists(marker)


def test_damaged_foreign_and_later_checkpoints_are_named(trained_run, tmp_path):
    (tmp_path / 'cut.pth').write_bytes((trained_run[0] / 'model.pth').read_bytes()[:999])
    torch.save(dict(state_dict={}), tmp_path / 'foreign.pth')
    torch.save(dict(meta=dict(mmllocnet_format=99)), tmp_path / 'later.pth')
    for name, cause in dict(
        cut='damaged', foreign='not written by', later='Upgrade', gone='no such'
    ).items():
        with pytest.raises(InputError, match=f'{name}.pth.*{cause}'):
            Detector(tmp_path / f'{name}.pth')


def test_an_epoch_s_checkpoint_detects_too(trained_run):
    assert Detector(trained_run[0] / 'epoch_5.pth', tta=True)(np.asarray(IMAGE)).names[0] == 'green'


@pytest.mark.parametrize('name', ['train.py', 'check_data.py'])
def test_a_mistake_ends_a_tool_with_one_message(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    message = run_tool(monkeypatch, name, CUSTOM, '--data-root', 'nowhere')
    assert message.startswith('error: ') and 'nowhere: no such directory' in message


def test_a_misspelt_option_is_named(squares_dataset, tmp_path, monkeypatch):
    options = (
        '--data-root',
        squares_dataset,
        '--cfg-options',
        'train_dataloader.dataset.indexes=3',
    )
    assert "'indexes'" in run_tool(
        monkeypatch, 'train.py', CUSTOM, '--work-dir', tmp_path, *options
    )


def test_check_data_counts_images_and_measures_recall(squares_dataset, tmp_path):
    lines = list(check_data(make_toy_config(squares_dataset, tmp_path)))
    assert lines[1] == '25 training images, 3 classes, 5 with no tag'
    assert '100.0% at IoU 0.5' in lines[-2]
