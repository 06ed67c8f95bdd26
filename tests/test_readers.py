import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmllocnet import InputError
from mmllocnet.datasets import CocoTagDataset, FolderTagDataset, VOCTagDataset, get_data_infos
from mmllocnet.datasets.checks import check_tags
from mmllocnet.datasets.readers.table import read_table

IMAGES = ['a/001.jpg', 'b/001.jpg', 'b/NA.png', 'b/café.JPG']
TAGS = {'a/001.jpg': ['cat', 'dog'], 'b/001.jpg': ['dog'], 'b/NA.png': [], 'b/café.JPG': ['cat']}
CLEAN = 'image,tags\na/001.jpg,cat;dog\nb/001.jpg,dog\nb/NA.png,\nb/café.JPG,cat\n'
FLAGS = 'image,cat,dog\na/001.jpg,1,1\nb/001.jpg,0,1\nb/NA.png,0,0\nb/café.JPG,1,0\n'


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    """MMEngine collects garbage after building each dataset, which takes most of a test's time."""
    monkeypatch.setattr('gc.collect', lambda: 0)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_table(root, text):
    return write_files(root, {**{name: name for name in IMAGES}, 'tags.csv': text})


def get_tags(dataset):
    classes = dataset.metainfo['classes']
    return {
        x['file_name']: [classes[tag].lower() for tag in x['tags']] for x in get_data_infos(dataset)
    }


TABLES = dict(
    clean=CLEAN,
    bom_crlf='\ufeff' + CLEAN.replace('\n', '\r\n'),
    old_mac=CLEAN.replace('\n', '\r'),
    semicolons=CLEAN.replace(',', ';'),
    commas_in_semicolons=CLEAN.replace(',', ';').replace('cat;dog', 'cat, dog'),
    tabs=CLEAN.replace(',', '\t'),
    quoted=CLEAN.replace('cat;dog', ' "cat, dog" '),
    unquoted=CLEAN.replace(';', ','),
    python_list=CLEAN.replace('cat;dog', '''"['cat', 'dog']"''').replace('png,', 'png,[]'),
    upper=CLEAN.upper(),
    mixed_case=CLEAN.replace('cat;dog', 'Cat;DOG'),
    spaces=CLEAN.replace(',', ' \u00a0, ').replace('\n', ' \n '),
    blank_rows='\n,\n' + CLEAN.replace('\n', '\n\n,\n'),
    title='sep=,\nMy photos, 2024\n\n' + CLEAN,
    windows=CLEAN.replace('/', '\\'),
    absolute=CLEAN.replace('\na/', '\nC:\\Users\\me\\photos\\a\\').replace('\nb/', '\n/home/me/b/'),
    decomposed=unicodedata.normalize('NFD', CLEAN),
    bare_names=CLEAN.replace('b/NA.png', 'NA').replace('b/café', 'café'),
    row_per_tag=CLEAN.replace('cat;dog', 'cat\na/001.jpg,dog'),
    other_columns='n,Labels,File name,note\n1,cat|dog,a/001.jpg,x\n2,dog,b/001.jpg\n'
    '3,_none,b/NA.png\n4,cat,b/café.JPG',
    numbered=CLEAN.replace('tags', 'tag 1,tag 2').replace(';', ','),
    code_fence=f'```csv\n{CLEAN}```\n',
    full_width_and_period=CLEAN.replace('cat;dog', 'cat;dog;ｃａｔ;dog.'),
    flags=FLAGS,
    flags_with_notes=FLAGS.replace('dog', 'dog,Notes').replace('1,1', '1E+00,1,blurred'),
    invisible=CLEAN.replace('cat;dog', 'cat\u200b;dog\x00'),
    flags_as_words=FLAGS.replace(',1', ';TRUE').replace(',0', ';').replace(',', ';'),
    flags_with_index=',' + FLAGS.replace(',1', ',1.0').replace('\n', '\n7,').removesuffix('7,'),
)


@pytest.mark.parametrize('name', TABLES)
def test_a_table_as_people_save_it(tmp_path, name):
    dataset = FolderTagDataset(data_root=write_table(tmp_path, TABLES[name]))
    assert get_tags(dataset) == TAGS
    assert [name.lower() for name in dataset.metainfo['classes']] == ['cat', 'dog']


@pytest.mark.parametrize(
    'text, cause',
    [
        (CLEAN.removeprefix('image,tags\n'), 'no header'),
        (CLEAN.replace('a/001', '001'), 'line 2: "001.jpg" could be a/001.jpg or b/001.jpg'),
        (CLEAN.replace(';', ' '), '"cat dog" could be one tag or several'),
        (CLEAN.replace('b/001.jpg', ''), 'line 3: the image cell is empty'),
        (CLEAN.replace('cat;', '"cat;'), 'line 2: .* quotation mark'),
        (CLEAN.encode('utf-16'), 'not UTF-8'),
        (FLAGS.replace('0,1', '0,2'), 'line 3: "2" under "dog" is not 0 or 1'),
        (FLAGS + 'a/001.jpg,0,1', 'line 6: an earlier row'),
        ('image,label\na/001.jpg,1\nb/001.jpg,0', 'only yes and no'),
        ('image,tags\n', 'No images'),
    ],
)
def test_an_ambiguous_table_names_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        FolderTagDataset(data_root=write_table(tmp_path, text))


def test_a_missing_image_is_not_taken_for_another_of_the_same_name(tmp_path):
    dataset = FolderTagDataset(
        data_root=write_table(tmp_path, 'image,tags\na/NA.png,NA\nb/001.jpg,001')
    )
    assert get_tags(dataset) == {'a/NA.png': ['na'], 'b/001.jpg': ['001']}
    assert '3 images are not listed' in dataset.notes[0]


WORDS = st.text('abé猫"\'.-<=', min_size=2, max_size=5)


@given(
    st.dictionaries(WORDS, st.sets(WORDS, max_size=3), min_size=1),
    st.sampled_from(',;\t'),
    st.booleans(),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, tags, delimiter, quote_all):
    root, text = tmp_path_factory.mktemp('table'), io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    rows = [
        ['image', 'tags'],
        *([f'{name}.jpg', ', '.join(listed)] for name, listed in tags.items()),
    ]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    catalog = read_table(write_files(root, {'t.csv': text.getvalue()}) / 't.csv', root.joinpath)
    assert {x.path.name[:-4]: set(x.tags) for x in catalog.records} == tags


@pytest.mark.parametrize('top', ['', 'train/'])
def test_class_directories(tmp_path, top):
    files = {
        'cat/1.jpg': 'both',
        'Dog/copy.jpg': 'both',
        'Dog/in/1.jpg': 'dog!',
        '_None/1.jpg': 'x',
    }
    root = write_files(tmp_path, {top + name: content for name, content in files.items()})
    expected = {'Dog/copy.jpg': ['cat', 'dog'], 'Dog/in/1.jpg': ['dog'], '_None/1.jpg': []}
    assert get_tags(FolderTagDataset(data_root=root)) == {top + k: v for k, v in expected.items()}


def test_images_outside_class_directories_are_refused(tmp_path):
    with pytest.raises(InputError, match='2.jpg, are in no class directory'):
        FolderTagDataset(data_root=write_files(tmp_path, {'cat/1.jpg': '', '2.jpg': ''}))


def make_voc_xml(*objects):
    box = '<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>10</xmax><ymax>20.0</ymax></bndbox>'
    part = f'<part><name>head</name>{box}</part>'
    items = [
        f'<object><name>{n}</name><difficult>{d}</difficult>{part}{box}</object>'
        for n, d in objects
    ]
    return f'<annotation>{"".join(items)}</annotation>'


@pytest.fixture
def devkit(tmp_path):
    files = {
        'ImageSets/Main/train.txt': '1\r\n2\r\n\r\n',
        'Annotations/1.xml': make_voc_xml(('cat', 0), ('dog', 1)),
        'Annotations/2.xml': make_voc_xml(),
        'JPEGImages/1.jpg': '1',
        'JPEGImages/2.jpg': '2',
    }
    return write_files(tmp_path / 'VOC2007', files).parent


@pytest.mark.parametrize('kind', [VOCTagDataset, FolderTagDataset])
def test_voc_gives_tags_in_training_and_boxes_in_testing(devkit, kind):
    training = kind(data_root=devkit)
    assert list(get_tags(training).values()) == [['cat', 'dog'], []]
    assert set(training.get_data_info(0)) == {
        'img_id',
        'img_path',
        'file_name',
        'tags',
        'sample_idx',
    }
    instances = kind(data_root=devkit, test_mode=True).get_data_info(0)['instances']
    assert [(x['bbox'], x['ignore_flag']) for x in instances] == [
        ([0, 1, 10, 20], d) for d in (0, 1)
    ]


def test_ground_truth_follows_filters_and_indices(devkit):
    write_files(devkit, {'VOC2007/ImageSets/Main/train.txt': '2\n1\n'})
    dataset = VOCTagDataset(data_root=devkit, filter_cfg=dict(filter_empty_gt=True), indices=[0])
    assert 'instances' not in dataset.get_data_info(0) and 'instances' not in dataset[0]
    assert dataset.get_ground_truth(0) == [
        dict(bbox=[0, 1, 10, 20], bbox_label=7, ignore_flag=0),
        dict(bbox=[0, 1, 10, 20], bbox_label=11, ignore_flag=1),
    ]


def test_unknown_classes_are_named(devkit):
    with pytest.raises(InputError, match="Unknown classes .'kat'"):
        VOCTagDataset(data_root=devkit, metainfo=dict(classes=['kat']))
    write_files(devkit, {'VOC2007/Annotations/2.xml': make_voc_xml(('yak', 0))})
    with pytest.raises(InputError, match='2.xml: unknown class "yak"'):
        VOCTagDataset(data_root=devkit)


def make_coco_json(category=9):
    return json.dumps(
        dict(
            images=[dict(id=5, file_name='1.jpg'), dict(id=6, file_name='2.jpg')],
            categories=[dict(id=9, name='cat'), dict(id=2, name='unused')],
            annotations=[dict(image_id=5, category_id=category, bbox=[1, 2, 3, 4], iscrowd=1)],
        )
    )


def test_coco_files_are_matched_with_their_directories(tmp_path):
    files = {f'{split}/{i}.jpg': '' for split in ('train', 'valid') for i in (1, 2)}
    files |= {
        'annotations/train.json': make_coco_json(),
        'valid/_annotations.coco.json': make_coco_json(),
    }
    root = write_files(tmp_path, files)
    assert get_tags(FolderTagDataset(data_root=root)) == {'train/1.jpg': ['cat'], 'train/2.jpg': []}
    held_out = FolderTagDataset(data_root=root, held_out=True, test_mode=True).get_data_info(0)
    assert held_out['file_name'] == 'valid/1.jpg'
    assert held_out['instances'] == [dict(bbox=[1, 2, 4, 6], bbox_label=0, ignore_flag=1)]
    stock = CocoTagDataset(
        data_root=root, ann_file='annotations/train.json', data_prefix=dict(img='train')
    )
    assert stock.metainfo['classes'] == ('unused', 'cat') and stock.get_data_info(0)['img_id'] == 5


@pytest.mark.parametrize(
    'text, cause', [(make_coco_json(3), 'unknown category_id 3'), ('{"ima', 'not valid JSON')]
)
def test_a_broken_coco_file_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=f'a.json: .*{cause}'):
        FolderTagDataset(data_root=write_files(tmp_path, {'a.json': text}))


def test_one_class_needs_images_without_it():
    assert check_tags({'rust': 20}, 40) == []
    with pytest.raises(InputError, match='Every image is tagged "rust"'):
        check_tags({'rust': 40}, 40)


def test_likely_misspellings_are_pointed_out():
    counts = {'car': 90, 'cat': 30, 'dog': 50, 'dgo': 1, 'bicycle': 40, 'bicylce': 2, 'dogs': 3}
    misspelled_names = [
        warning.split('"')[1] for warning in check_tags(counts, 200) if 'misspelling' in warning
    ]
    assert misspelled_names == ['dgo', 'bicylce', 'dogs']
