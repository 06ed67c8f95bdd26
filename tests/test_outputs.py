"""What detect.py, test.py and demo.py write, and what they must not replace."""

import json
import logging
import shutil
import signal
import threading

import numpy as np
import pytest
from commands import list_files, run_tool
from PIL import Image
from toy import make_toy_config, paint

from mmllocnet import InputError, evaluate
from mmllocnet.apis import Detections, fonts
from mmllocnet.apis.batch import detect_to_directory, list_input_files
from mmllocnet.apis.drawing import draw_boxes
from mmllocnet.datasets import scenes
from mmllocnet.utils.files import write_text
from mmllocnet.utils.images import convert_array

RESULT_FILES = ['detections.json', 'object_counts.csv']


class StubDetector:
    """Returns no boxes, and calls ``before_image`` with each image's index."""

    classes, bit_depth = ('cat',), None

    def __init__(self, before_image=lambda index: None):
        self.before_image = before_image

    def compute_settings_hash(self):
        return 'stub'

    def stream(self, paths):
        for index, path in enumerate(paths):
            self.before_image(index)
            yield Detections(path, self.classes, (12, 16))


def save_images(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new('RGB', (16, 12)).save(directory / name, 'PNG')
    return directory


def run_detection(input_directory, output_directory, *args, **options):
    inputs = list_input_files([input_directory])
    detect_to_directory(StubDetector(*args), *inputs, output_directory, **options)
    return json.loads((output_directory / 'detections.json').read_text())


@pytest.mark.parametrize('name', ['pictures/IMG_1.jpg', *RESULT_FILES, 'pictures'])
def test_detect_refuses_to_replace_the_user_s_file_before_it_starts(tmp_path, name):
    write_text(tmp_path / name, 'from the user')
    with pytest.raises(InputError, match=f'not written by "detect"(?s:.*){name}'):
        run_detection(save_images(tmp_path / 'new', ['IMG_1.jpg']), tmp_path, pytest.fail)
    assert (tmp_path / name).read_text() == 'from the user'


@pytest.mark.parametrize('draw', [False, True])
def test_detect_does_not_delete_its_input(tmp_path, draw):
    run_detection(save_images(tmp_path / 'new', ['1.jpg']), tmp_path)
    with pytest.raises(InputError, match='input'):
        run_detection(tmp_path / 'pictures', tmp_path, draw=draw)
    assert (tmp_path / 'pictures/1.jpg').exists()


def test_each_image_has_its_own_drawing_and_none_is_stale(tmp_path):
    names = ['x.png', 'x.png.jpg', 'X.png', 'a\\x.jpg', 'a/x.jpg', 'A:1.jpg', 'B:1.jpg']
    names += [f'{"n" * 250}{index}.png' for index in range(2)]
    out = tmp_path / 'out'
    content = run_detection(save_images(tmp_path / 'first', names), out)
    assert sorted(image['file_name'] for image in content['images']) == sorted(names)
    assert len({name.casefold() for name in list_files(out / 'pictures')}) == len(names)
    assert content['info']['image_root'] == '../first' and content['info']['complete']
    run_detection(save_images(tmp_path / 'second', ['1.jpg', '1.png']), out)
    assert list_files(out) == [*RESULT_FILES, 'pictures/1.jpg', 'pictures/1.png.jpg']
    run_detection(tmp_path / 'second', out, draw=False)
    assert list_files(out) == RESULT_FILES


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_delivered_after_the_partial_detections_are_written(tmp_path, number):
    directory, contents = save_images(tmp_path / 'new', ['1.jpg', '2.jpg', '3.jpg']), []

    def read_detections(*_):
        contents.append(json.loads((tmp_path / 'detections.json').read_text()))

    previous_handler = signal.signal(number, read_detections)
    try:
        run_detection(directory, tmp_path, lambda index: index and signal.raise_signal(number))
    finally:
        signal.signal(number, previous_handler)
    (content,) = contents
    assert [image['file_name'] for image in content['images']] == ['1.jpg', '2.jpg']
    assert content['info']['complete'] is False and content['info']['input_image_count'] == 3
    assert not (tmp_path / 'object_counts.csv').exists()


def test_detection_does_not_wait_for_drawing(tmp_path, monkeypatch):
    last_image_started, draw = threading.Event(), Detections.draw
    monkeypatch.setattr(Detections, 'draw', lambda x: last_image_started.wait(20) and draw(x))
    directory = save_images(tmp_path / 'new', ['1.jpg', '2.jpg'])
    run_detection(directory, tmp_path, lambda index: index and last_image_started.set())
    assert list_files(tmp_path / 'pictures') == ['1.jpg', '2.jpg']


@pytest.mark.parametrize('score_thr', ['50', 'nan', '-0.1'])
@pytest.mark.parametrize(
    'tool', [('detect.py', 'model.pth', '.'), ('export.py', 'a', '--format=voc')]
)
def test_an_invalid_score_threshold_is_refused(tmp_path, monkeypatch, tool, score_thr):
    monkeypatch.chdir(save_images(tmp_path, ['1.jpg']))
    message = run_tool(monkeypatch, *tool, '--out', 'out', '--score-thr', score_thr)
    assert 'from 0 to 1' in message and not (tmp_path / 'out').exists()


def test_show_dir_does_not_replace_the_user_s_file(trained_run, squares_dataset, tmp_path):
    write_text(tmp_path / 'shown/val/00.png.jpg', 'from the user')
    cfg = make_toy_config(squares_dataset, tmp_path)
    with pytest.raises(InputError, match='00.png.jpg'):
        evaluate(cfg, trained_run[0] / 'model.pth', ['test'], show_dir=tmp_path / 'shown')
    assert list_files(tmp_path) == ['shown/val/00.png.jpg']


def test_metrics_on_the_training_images_are_not_called_test(trained_run, squares_dataset, tmp_path):
    shutil.copytree(squares_dataset / 'val', tmp_path / 'data/val')
    shutil.copy(squares_dataset / 'val.json', tmp_path / 'data/train.json')
    cfg = make_toy_config(tmp_path / 'data', tmp_path / 'run', log_level='INFO')
    metrics = evaluate(cfg, trained_run[0] / 'model.pth', ['test'])
    assert metrics == dict(train=trained_run[1]['test'])
    log = next(tmp_path.rglob('*.log')).read_text()
    assert 'Epoch(train images)' in log and 'Epoch(test)' not in log


@pytest.mark.parametrize('name', ['scenes/train.json', 'run/model.pth', 'run/epoch_1.pth'])
def test_the_demo_does_not_replace_the_user_s_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        scenes, 'make_scenes', lambda root, split, *_, **__: write_text(root / f'{split}.json', '')
    )
    write_text(tmp_path / name, 'from the user')
    assert name in run_tool(monkeypatch, 'demo.py', '--work-dir', tmp_path)
    assert (tmp_path / name).read_text() == 'from the user'


def draw_caption(name):
    image, box = convert_array(np.asarray(paint([], []))), np.array([[5, 40, 120, 90]])
    return draw_boxes(image, box, np.array([0]), [0.5], [name]).tobytes()


def test_cjk_class_names_have_distinct_glyphs():
    pytest.importorskip('noto_cjk_sans_jp_regular')
    names = ['猫', '犬', '鸟', 'ね', 'ネ', '개', 'class 1']
    assert len(set(map(draw_caption, names))) == len(names)


def test_a_class_name_with_no_font_is_drawn_as_its_category_id(monkeypatch):
    messages = []
    monkeypatch.setattr(fonts, 'print_log', lambda text, _, level: messages.append((text, level)))
    # U+10FFFF is a noncharacter, which no font has.
    assert draw_caption('\U0010ffff') == draw_caption('\U0010ffff') == draw_caption('class 1')
    ((text, level),) = messages
    assert 'images show "class 1"' in text and level == logging.WARNING
