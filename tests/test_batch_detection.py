"""Videos, object counts and resuming in detect.py."""

import csv
import io
import os
import shutil
from contextlib import suppress

import av
import cv2
import numpy as np
import pytest
from commands import list_files, run_tool
from hypothesis import given
from hypothesis import strategies as st
from toy import paint

from mmllocnet import Detections, InputError, export
from mmllocnet.apis import batch
from mmllocnet.apis.detection_journal import DetectionJournal, ImageRecord
from mmllocnet.apis.object_counts import encode_object_counts, escape_cell
from mmllocnet.utils.files import read_json, write_text
from mmllocnet.utils.videos import FrameReader, read_frames

GREY_STEP = 20
FRAME_RATE = 10


def make_grey_image(level):
    return np.full((48, 64, 3), GREY_STEP * level, np.uint8)


def get_grey_level(pixels):
    return round(pixels.mean() / GREY_STEP)


def write_video(path, frames=None, codec='mpeg4', rotation=0, **options):
    """Write BGR ``frames``. By default there are 7, and each one's grey level is its index."""
    frames = frames or [make_grey_image(level) for level in range(7)]
    with av.open(str(path), 'w', options=options) as container:
        container.metadata['title'] = 'TITLE'
        stream = container.add_stream(codec, FRAME_RATE)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.bit_rate = 10**6
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, 'bgr24')))
        container.mux(stream.encode())
    return path


class GreyLevelDetector:
    """Returns one box for each grey level, and fails after ``max_image_count`` images."""

    classes, bit_depth = ('cat', 'dog'), None

    def __init__(self, label=0, max_image_count=None):
        self.label, self.max_image_count, self.levels = label, max_image_count, []

    def compute_settings_hash(self):
        return str(self.label)

    def stream(self, sources):
        for source in sources:
            if len(self.levels) == self.max_image_count:
                raise MemoryError
            pixels = source if isinstance(source, np.ndarray) else cv2.imread(str(source))
            if pixels is None:
                yield Detections(source, self.classes, error=f'{source}: cannot be read')
                continue
            self.levels.append(count := get_grey_level(pixels))
            boxes = np.float32([[1 / 3, 2, 30, 40]] * count).reshape(-1, 4)
            labels, scores = np.full(count, self.label), np.full(count, 2 / 3, np.float32)
            yield Detections(source, self.classes, pixels.shape[:2], boxes, labels, scores)


@pytest.fixture
def input_directory(tmp_path):
    """Three images and two videos, which give 9 results at a frame stride of 3."""
    (directory := tmp_path / 'input').mkdir()
    for name, level in dict(a=1, c=2, e=4).items():
        cv2.imwrite(str(directory / f'{name}.png'), make_grey_image(level))
    write_video(directory / 'b.mp4')
    write_video(directory / 'd.AVI')
    return directory


def run_detection(input_directory, output_directory, detector=None, frame_stride=3, **options):
    detector, inputs = detector or GreyLevelDetector(), batch.list_input_files([input_directory])
    return batch.detect_to_directory(
        detector, *inputs, output_directory, frame_stride=frame_stride, **options
    )


def interrupt_detection(input_directory, output_directory, image_count, **options):
    detector = GreyLevelDetector(max_image_count=image_count)
    with pytest.raises(MemoryError):
        run_detection(input_directory, output_directory, detector, **options)


def read_all_files(directory):
    """Return the content of each file, hidden ones included. The manifest has no order."""
    paths = [x for x in directory.rglob('*') if x.is_file() and x.suffix != '.lock']
    return {
        x.relative_to(directory): read_json(x) if x.match('.*.json') else x.read_bytes()
        for x in paths
    }


def parse_rows(content):
    return list(csv.reader(io.StringIO(content.decode('utf-8-sig'), newline='')))


def test_every_image_and_every_nth_frame_has_a_row_an_entry_and_a_drawing(input_directory):
    out = input_directory / 'out'
    assert run_detection(input_directory, out) == (3, 6, [])
    frame_rows = [['0', '0.0', '0', '0'], ['3', '0.3', '3', '0'], ['6', '0.6', '6', '0']]
    assert parse_rows((out / 'object_counts.csv').read_bytes()) == [
        ['file_name', 'frame_index', 'time_seconds', 'cat', 'dog'],
        ['a.png', '', '', '1', '0'],
        *(['b.mp4', *row] for row in frame_rows),
        ['c.png', '', '', '2', '0'],
        *(['d.AVI', *row] for row in frame_rows),
        ['e.png', '', '', '4', '0'],
    ]
    content = read_json(out / 'detections.json')
    assert content['images'][2] == dict(
        id=3, file_name='b.mp4', width=64, height=48, frame_index=3, time_seconds=0.3
    )
    assert sum(x['image_id'] == 3 for x in content['annotations']) == 3
    assert list_files(out / 'pictures/b.mp4') == ['000000.jpg', '000003.jpg', '000006.jpg']


def test_detect_counts_the_objects_in_a_rotated_video(trained_run, tmp_path, monkeypatch):
    images = [paint([[10, 20, 55, 65]], [name]) for name in ('red', 'green', 'blue')]
    frames = [np.ascontiguousarray(np.rot90(np.asarray(x)[..., ::-1])) for x in images]
    path = write_video(tmp_path / '=a.mov', frames, rotation=-90)
    options = '--out', tmp_path / 'out', '--frame-stride', 2
    assert run_tool(monkeypatch, 'detect.py', trained_run[0] / 'model.pth', path, *options) is None
    header, *rows = parse_rows((tmp_path / 'out/object_counts.csv').read_bytes())
    assert [row[:2] for row in rows] == [["'=a.mov", '0'], ["'=a.mov", '2']]
    assert [header[3 + np.argmax(list(map(int, row[3:])))] for row in rows] == ['red', 'blue']
    box = read_json(tmp_path / 'out/detections.json')['annotations'][0]['bbox']
    assert box == pytest.approx([10, 20, 45, 45], abs=12)


@pytest.mark.parametrize(
    'name, codec',
    [('a:%d.mp4', 'libx264'), ('é\udcff.mkv', 'libx264'), ('a.mts', 'libx264'), ('a.wmv', 'wmv2')],
)
def test_frames_have_their_index_and_time_in_presentation_order(tmp_path, monkeypatch, name, codec):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / f'a{os.path.splitext(name)[1]}', codec=codec).rename(name)
    frames = [(index, time, get_grey_level(read())) for index, time, read in read_frames(name)]
    assert frames == [(index, index / FRAME_RATE, index) for index in range(7)]


def test_metadata_in_another_encoding_does_not_prevent_decoding(tmp_path):
    path = write_video(tmp_path / 'a.avi')
    assert b'TITLE' in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b'TITLE', b'\xff\xe9TLE'))
    assert len(list(read_frames(path))) == 7


def test_unreadable_videos_are_reported_and_cost_no_other_result(input_directory, tmp_path):
    rng = np.random.default_rng(0)
    frames = [rng.integers(0, 256, (48, 64, 3), np.uint8) for _ in range(20)]
    path = write_video(input_directory / 'truncated.mp4', frames, movflags='faststart')
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    write_text(input_directory / 'empty.mov', '')
    write_text(input_directory / 'playlist.mp4', 'ffconcat version 1.0\nfile b.mp4\n')
    unknown_codec = (input_directory / 'd.AVI').read_bytes().replace(b'FMP4', b'ZZZZ')
    (input_directory / 'unknown.avi').write_bytes(unknown_codec)
    image_count, frame_count, errors = run_detection(input_directory, tmp_path / 'out')
    assert image_count == 3 and 6 < frame_count < 13
    expected = ['empty.mov: cannot be read', 'playlist.mp4: cannot be read', 'truncated or corrupt']
    expected.append('unknown.avi: has no video stream with a supported codec')
    assert all(text in error for text, error in zip(expected, errors, strict=True))


@pytest.mark.parametrize('name', ['pictures/b.mp4', 'pictures/b.mp4/000006.jpg'])
def test_a_user_s_file_at_a_frame_s_path_is_refused_first(input_directory, tmp_path, name):
    write_text(tmp_path / 'out' / name, 'from the user')
    with pytest.raises(InputError, match=name):
        run_detection(input_directory, tmp_path / 'out', GreyLevelDetector(max_image_count=0))


def test_a_frame_stride_under_one_is_refused(input_directory, tmp_path):
    with pytest.raises(InputError, match='at least 1, not 0'):
        run_detection(input_directory, tmp_path / 'out', frame_stride=0)


def test_exports_have_a_file_for_each_frame(input_directory, tmp_path):
    run_detection(input_directory, tmp_path / 'out')
    for format in ('yolo', 'voc'):
        export(tmp_path / 'out/detections.json', tmp_path / format, format)
    for index in (0, 3, 6):
        stem = f'b.mp4/00000{index}'
        assert get_grey_level(cv2.imread(str(tmp_path / f'yolo/images/{stem}.jpg'))) == index
        assert (tmp_path / f'yolo/labels/{stem}.txt').read_text().count('\n') == index
        assert (tmp_path / f'voc/{stem}.xml').read_text().count('<object>') == index
    (input_directory / 'b.mp4').unlink()
    with pytest.raises(InputError, match='--image-root(?s:.*)b.mp4'):
        export(tmp_path / 'out/detections.json', tmp_path / 'other', 'yolo')


def test_a_frame_reader_serves_requests_in_any_order(tmp_path):
    reader = FrameReader(write_video(tmp_path / 'a.mp4'), [1, 4, 5, 9])
    assert [get_grey_level(reader.read_pixels(index)) for index in (4, 1, 5)] == [4, 1, 5]
    with pytest.raises(InputError, match='frame 9'):
        reader.read_pixels(9)


@pytest.mark.parametrize('draw', [False, True])
def test_a_run_resumes_to_the_same_files_from_a_kill_at_any_write(
    input_directory, tmp_path, monkeypatch, draw
):
    # A copy of the directory is what SIGKILL would leave, since no cleanup has run in it.
    snapshots, append_record, replace = [], DetectionJournal.append_record, type(tmp_path).replace
    records = []

    def take_snapshot():
        directory = shutil.copytree(tmp_path / 'expected', tmp_path / f'killed-{len(snapshots)}')
        snapshots.append((directory, sum(isinstance(x, ImageRecord) for x in records)))

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), 'replace', lambda *x: (take_snapshot(), replace(*x)))
        patch.setattr(
            DetectionJournal,
            'append_record',
            lambda journal, x: (take_snapshot(), append_record(journal, x), records.append(x)),
        )
        run_detection(input_directory, tmp_path / 'expected', draw=draw)
    expected = read_all_files(tmp_path / 'expected')
    assert {record_count for _, record_count in snapshots} == set(range(10))
    # The last write is the manifest's, when the run is finished and has no journal.
    for directory, record_count in snapshots[:-1]:
        for path in directory.glob('.*.jsonl'):
            path.write_bytes(path.read_bytes() + b'\n{"file_name": "a.p')
        run_detection(input_directory, directory, detector := GreyLevelDetector(), draw=draw)
        assert len(detector.levels) == 9 - record_count
        assert read_all_files(directory) == expected


def test_repeated_interruptions_detect_and_decode_nothing_twice(
    input_directory, tmp_path, monkeypatch
):
    for image_count in (2, 2, 3):
        interrupt_detection(input_directory, input_directory / 'out', image_count)
    decoded_names = []
    monkeypatch.setattr(
        batch, 'read_frames', lambda path: decoded_names.append(path.name) or read_frames(path)
    )
    run_detection(input_directory, input_directory / 'out', detector := GreyLevelDetector())
    assert detector.levels == [3, 6] and decoded_names == ['d.AVI']


@pytest.mark.parametrize('draw_before, draw_after', [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize('change', ['model', 'frame_stride', 'inputs', 'drawing'])
def test_a_change_after_an_interruption_gives_the_files_of_a_new_run(
    input_directory, tmp_path, change, draw_before, draw_after
):
    interrupt_detection(input_directory, tmp_path / 'actual', 8, draw=draw_before)
    if change == 'inputs':
        cv2.imwrite(str(input_directory / 'a.png'), make_grey_image(5))
        (input_directory / 'c.png').rename(input_directory / '0.png')
        write_video(input_directory / 'b.mp4', [make_grey_image(2)] * 2)
    if change == 'drawing':
        with suppress(FileNotFoundError):
            (tmp_path / 'actual/pictures/b.mp4/000003.jpg').unlink()
    for name in ('actual', 'expected'):
        detector = GreyLevelDetector(label=int(change == 'model'))
        frame_stride = 2 if change == 'frame_stride' else 3
        run_detection(input_directory, tmp_path / name, detector, frame_stride, draw=draw_after)
    assert read_all_files(tmp_path / 'actual') == read_all_files(tmp_path / 'expected')


def test_a_second_run_retries_only_the_unreadable_files(input_directory, tmp_path):
    write_text(input_directory / 'c.png', 'not an image')
    assert 'c.png' in run_detection(input_directory, tmp_path / 'out').errors[0]
    cv2.imwrite(str(input_directory / 'c.png'), make_grey_image(5))
    summary = run_detection(input_directory, tmp_path / 'out', detector := GreyLevelDetector())
    assert summary == (3, 6, []) and detector.levels == [5]


@pytest.mark.parametrize(
    'text',
    [
        *('=1+1', '+a', '-a.jpg', '@a', '\t=a', '\r\n=a', '＝a', "'a", '#N/A', 'TRUE'),
        *('007', '1e5', '1-2', '3/4', '50%', '$5', '10:30 PM', 'MARCH1', '2-Sep', '2020-01-01T1:2'),
    ],
)
def test_a_cell_that_a_spreadsheet_would_convert_is_escaped(text):
    assert escape_cell(text) == f"'{text}"


@pytest.mark.parametrize('text', ['cat', '猫', 'marmot 2', '007.jpg', '2020-01/1.png', 'a=b', 'T1'])
def test_ordinary_text_is_not_escaped(text):
    assert escape_cell(text) == text


@given(st.text(st.sampled_from('=+-@\'",;\t\r\n 1a猫'), min_size=1))
def test_a_name_is_one_cell_that_is_no_formula_and_can_be_restored(name):
    record = ImageRecord(name, '', None, None, [1, 1], [], [0, 0], [])
    content = encode_object_counts([record], [name])
    (*_, class_cell), (file_cell, *cells) = parse_rows(content)
    assert content.startswith(b'\xef\xbb\xbf') and cells == ['', '', '2']
    assert class_cell == file_cell and file_cell.removeprefix("'") == name
    assert not file_cell.lstrip().startswith(tuple('=+-@'))
