import pytest
from test_layouts import encode_image, make_class_directories
from test_readers import skip_garbage_collection, write_files  # noqa: F401
from toy import CUSTOM

from mmllocnet import InputError, load_config
from mmllocnet.apis.data_check import check_data
from mmllocnet.datasets.checks import check_duplicates, check_images, check_tags


def test_the_list_of_missing_images_is_capped(tmp_path):
    with pytest.raises(InputError) as error:
        check_images(str(tmp_path / f'{index}.jpg') for index in range(100))
    lines = str(error.value).splitlines()
    assert (lines[0], len(lines)) == ('Missing or broken images (100):', 22)
    assert lines[-1] == '  ... and 80 more'


def test_identical_images_are_reported(tmp_path):
    write_files(tmp_path, dict(a='1 same', b='1 same', c='2 same', d='2 same', e='3 same'))

    def make_infos(**tags):
        return [dict(img_path=str(tmp_path / name), tags=[tag]) for name, tag in tags.items()]

    train_infos = make_infos(a=0, b=1, c=0, missing=0)
    conflict, leak = check_duplicates(train_infos, make_infos(d=0, e=0))
    assert conflict.endswith(f'different tags: {tmp_path / "a"} and {tmp_path / "b"}, ...')
    assert leak.startswith('1 held-out') and f'{tmp_path / "c"} and {tmp_path / "d"}' in leak
    assert check_duplicates(train_infos, train_infos) == [conflict]


def test_numbered_classes_are_not_misspellings():
    counts = {f'species {index}': 10 + index for index in range(2000)} | {'specis 12': 10}
    assert check_tags(counts, 10**6) == ['"specis 12" (10) may be a misspelling of "species 12".']


def test_check_data_names_the_layout_and_duplicates(tmp_path):
    names = make_class_directories(dict(a=['cat'], b=['dog']), 'train/')
    files = {name: encode_image((8 + index, 8)) for index, name in enumerate(names)}
    write_files(tmp_path, files | {'val/cat/c.jpg': files['train/cat/a.jpg']})
    lines = list(check_data(load_config(CUSTOM, tmp_path)))
    assert lines[0] == 'Found class directories: 2 images to train, 1 held out, 2 classes'
    assert lines[3].startswith('warning: 1 held-out images are identical to training images')
    assert lines[-1] == 'Ready to train.'
