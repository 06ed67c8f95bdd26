import errno
import os
from pathlib import Path, PurePosixPath

import pytest
from commands import list_files
from hypothesis import given
from hypothesis import strategies as st

from mmllocnet import InputError
from mmllocnet.utils.coco import CocoFile
from mmllocnet.utils.files import atomic_path, read_json, write_text
from mmllocnet.utils.images import find_images, walk_files
from mmllocnet.utils.manifest import MANIFEST_FILE
from mmllocnet.utils.output_directory import OutputDirectory
from mmllocnet.utils.output_names import assign_output_names, casefold_path


def write_outputs(directory, names, command='detect'):
    with OutputDirectory(directory, command) as output:
        output.reserve_names(names)
        for name in names:
            output.write_file(name, b'generated')


@pytest.mark.parametrize('error', [OSError(errno.ENOSPC, 'No space'), RuntimeError('No space')])
def test_a_failed_write_names_the_final_path(tmp_path, error):
    with (
        pytest.raises(OSError, match='model.pth: cannot be written.*No space'),
        atomic_path(tmp_path / 'model.pth') as temporary_path,
    ):
        temporary_path.touch()
        raise error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    'text', ['[' * 100_000, '9' * 100_000, '{}\n{}'], ids=['deep', 'int', 'lines']
)
def test_invalid_json_is_an_input_error(tmp_path, text):
    write_text(tmp_path / 'a.json', text)
    with pytest.raises(InputError, match='a.json: not valid JSON'):
        read_json(tmp_path / 'a.json')


def test_walk_skips_hidden_files_predictions_and_link_cycles(tmp_path):
    expected = ['z.jpg', 'a/1.JPG', 'a/Thumbs.db', 'b/detections.json', 'b/pictures/1.jpg']
    for name in (*expected, 'a/._1.JPG', '.DS_Store', '__MACOSX/1.jpg', '.trash/1.jpg'):
        write_text(tmp_path / name, '{}', durable=False)
    CocoFile(['cat']).write(tmp_path / 'run/localizations.json')
    (tmp_path / 'a/loop').symlink_to(tmp_path)
    (tmp_path / 'a/parent').symlink_to(tmp_path.parent)
    assert list(walk_files(tmp_path)) == [tmp_path / name for name in expected]


def test_walk_makes_a_linear_number_of_system_calls_in_nested_directories(tmp_path, monkeypatch):
    write_text(tmp_path.joinpath(*'a' * 100, '1.jpg'), '')
    calls = []
    for name, function in dict(stat=os.stat, lstat=os.lstat).items():
        monkeypatch.setattr(os, name, lambda *a, f=function, **k: calls.append(a) or f(*a, **k))
    assert [path.name for path in find_images(tmp_path)] == ['1.jpg']
    assert len(calls) < 300


@pytest.mark.parametrize('subdirectory', ['.', 'out'])
def test_walk_skips_outputs_and_not_the_user_s_files_among_them(tmp_path, subdirectory):
    directory = tmp_path / subdirectory
    write_outputs(directory, ['pictures/1.jpg', 'pictures/2.jpg'])
    for name in ('2.jpg', '3.jpg'):
        write_text(directory / 'pictures' / name, 'from the user')
    assert [path.name for path in walk_files(tmp_path)] == ['2.jpg', '3.jpg']


def test_a_second_run_deletes_only_its_own_unmodified_files(tmp_path):
    write_outputs(tmp_path, ['a/1.jpg', 'b/2.jpg', 'b/modified.jpg'])
    write_outputs(tmp_path, ['other.txt'], command='export')
    write_text(tmp_path / 'b/modified.jpg', 'GENERATED')
    write_outputs(tmp_path, ['b/2.jpg'])
    assert list_files(tmp_path) == ['b/2.jpg', 'b/modified.jpg', 'other.txt']
    assert not (tmp_path / 'a').exists()
    for name in ('b/modified.jpg', 'other.txt', 'other.txt/1.jpg', 'b'):
        with pytest.raises(InputError, match='not written by "detect", or have been modified'):
            write_outputs(tmp_path, [name])


def test_the_files_of_a_killed_run_are_replaced(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputDirectory, '__exit__', lambda self, *_: self._process_lock.release())
        write_outputs(tmp_path, ['1.jpg', '2.jpg'])
    write_outputs(tmp_path, ['1.jpg'])
    assert list_files(tmp_path) == ['1.jpg']


def test_a_file_created_during_the_run_is_not_replaced(tmp_path):
    with OutputDirectory(tmp_path, 'detect') as output:
        output.reserve_names(['1.jpg'])
        write_text(tmp_path / '1.jpg', 'from the user')
        with pytest.raises(InputError, match='1.jpg: another program'):
            output.write_file('1.jpg', b'generated')
    assert (tmp_path / '1.jpg').read_text() == 'from the user'


def test_a_concurrent_run_is_refused(tmp_path):
    with OutputDirectory(tmp_path, 'export'), pytest.raises(InputError, match='another run'):
        write_outputs(tmp_path, ['1.jpg'])


@pytest.mark.parametrize('text', ['[]', '{"a', '{"detect": {"files": {"../a": [0, ""]}}}'])
def test_a_corrupt_manifest_is_named(tmp_path, text):
    write_text(tmp_path / MANIFEST_FILE, text)
    with pytest.raises(InputError, match='outputs.json: corrupt manifest'):
        write_outputs(tmp_path, ['1.jpg'])


PATH_FRAGMENTS = ['a', 'A', 'é', 'e\u0301', '/', '\\', ':', '_', '..', '.jpg', '猫' * 85, '\udcff']


@given(st.lists(st.lists(st.sampled_from(PATH_FRAGMENTS), max_size=6).map(''.join), max_size=30))
def test_output_names_are_distinct_valid_and_relative(stems):
    names = assign_output_names(stems * 2, '.jpg')
    keys = {casefold_path(name) for name in names}
    assert len(keys) == 2 * len(stems)
    for path in map(PurePosixPath, names):
        assert not path.is_absolute() and '..' not in path.parts and path.suffix == '.jpg'
        assert all(len(part.encode()) <= 255 and not {'\\', ':'} & set(part) for part in path.parts)
        assert keys.isdisjoint(casefold_path(str(parent)) for parent in path.parents)


def test_a_valid_output_name_is_kept_when_a_sanitised_one_collides_with_it():
    names = assign_output_names(['a:1', 'a_1', 'é/猫'], '.txt')
    assert Path(names[0]).match('a_1-*.txt') and names[1:] == ['a_1.txt', 'é/猫.txt']
