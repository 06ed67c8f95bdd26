"""Data roots as labelling tools export them. Only the images with boxes are real image files."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from test_readers import skip_garbage_collection, write_files  # noqa: F401

from mmllocnet import InputError
from mmllocnet.datasets import CocoTagDataset, FolderTagDataset, VOCTagDataset, get_data_infos

TRAIN = {'p1': ['cat'], 'p2': ['dog'], 'p3': ['cat', 'dog'], 'p4': []}
VAL = {'v1': ['cat']}
TEST = {'e1': ['dog']}
CLASSES = ['cat', 'dog']
MARK = dict(description='Boxes found by mmllocnet')


def encode_image(size=(64, 48), orientation=1, format='PNG', **options):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new('L', size).save(buffer, format, exif=exif, **options)
    return buffer.getvalue()


def make_images(tags, directory=''):
    return {f'{directory}{stem}.jpg': stem for stem in tags}


def make_class_directories(tags, prefix=''):
    return {f'{prefix}{x}/{stem}.jpg': stem for stem in tags for x in tags[stem] or ['_none']}


def make_table(tags, header='image,tags', name='{}.jpg', separator=';', suffix=''):
    rows = (f'{name.format(stem)},{separator.join(x)}{suffix}' for stem, x in tags.items())
    return '\n'.join([header, *rows]) + '\n'


def make_coco(tags, name='{}.jpg', size=(64, 48), box=(8, 4, 16, 20), info=None, **extra):
    width, height = size
    images = [dict(id=x, file_name=name.format(x), width=width, height=height) for x in tags]
    annotations = [
        dict(image_id=stem, category_id=CLASSES.index(tag), bbox=box, **extra)
        for stem in tags
        for tag in tags[stem]
    ]
    categories = [dict(id=index, name=name) for index, name in enumerate(CLASSES)]
    return json.dumps(
        dict(info=info, images=images, annotations=annotations, categories=categories)
    )


def make_voc(tags, directory='', size=(64, 48), source=''):
    box = '<bndbox><xmin>9</xmin><ymin>5</ymin><xmax>24</xmax><ymax>24</ymax></bndbox>'
    header = f'{source}<size><width>{size[0]}</width><height>{size[1]}</height></size>'
    objects = {
        k: ''.join(f'<object><name>{x}</name>{box}</object>' for x in v) for k, v in tags.items()
    }
    return {
        f'{directory}{k}.xml': f'<annotation>{header}{v}</annotation>' for k, v in objects.items()
    }


def make_yolo(tags, directory='', values='0.25 0.5 0.25 0.5', name='{}.txt'):
    return {
        directory + name.format(stem): ''.join(f'{CLASSES.index(x)} {values}\n' for x in names)
        for stem, names in tags.items()
        if names
    }


def make_json_lines(tags, make_item):
    return ''.join(json.dumps(make_item(f'{stem}.jpg', x)) + '\n' for stem, x in tags.items())


def make_xmp(keywords, field='dc:subject'):
    items = ''.join(f'<rdf:li>{keyword}</rdf:li>' for keyword in keywords)
    return (
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" '
        'xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:lr="http://ns.adobe.com/lightroom/1.0/">'
        f'<rdf:Description><{field}><rdf:Bag>{items}</rdf:Bag></{field}></rdf:Description></rdf:RDF>'
    )


def make_splits(make_files, names=('train', 'valid', 'test')):
    """Join ``make_files(tags, split_name)`` for the three splits."""
    parts = map(make_files, (TRAIN, VAL, TEST), names)
    return {name: content for part in parts for name, content in part.items()}


def read_tags(root, **options):
    dataset = FolderTagDataset(data_root=root, **options)
    classes = dataset.metainfo['classes']
    return {
        info['file_name'].rpartition('/')[2].rpartition('.')[0]: [classes[x] for x in info['tags']]
        for info in get_data_infos(dataset)
    }


ALL = TRAIN | VAL | TEST
FLAT = make_images(ALL, 'images/')
SPLIT_IMAGES = make_splits(lambda tags, split: make_images(tags, f'{split}/'))
ULTRALYTICS = make_splits(
    lambda tags, x: make_images(tags, f'images/{x}/') | make_yolo(tags, f'labels/{x}/'),
    ('train', 'val', 'test'),
)
ROBOFLOW_YOLO = make_splits(
    lambda tags, x: make_images(tags, f'{x}/images/') | make_yolo(tags, f'{x}/labels/')
)
LISTS = make_splits(lambda tags, split: {f'{split}.txt': '\n'.join(tags)})

SPLIT_LAYOUTS = dict(
    roboflow_multilabel=SPLIT_IMAGES
    | make_splits(
        lambda tags, split: {
            f'{split}/_classes.csv': 'filename, Unlabeled, cat, dog\n'
            + ''.join(
                f'{k}.jpg, {int(not v)}, {int("cat" in v)}, {int("dog" in v)}\n'
                for k, v in tags.items()
            )
        }
    ),
    roboflow_coco=SPLIT_IMAGES
    | make_splits(lambda tags, x: {f'{x}/_annotations.coco.json': make_coco(tags)}),
    roboflow_voc=SPLIT_IMAGES | make_splits(lambda tags, x: make_voc(tags, f'{x}/')),
    roboflow_yolo=ROBOFLOW_YOLO
    | {'data.yaml': "train: ../train/images\nval: ../valid/images\nnames: ['cat', 'dog']"},
    yolo_absolute_entries=ROBOFLOW_YOLO
    | {'d.yml': 'train: /content/x/train/images\nval: C:\\x\\valid\\images\nnames: [cat, dog]'},
    yolo_path_and_name_dict=ULTRALYTICS
    | {
        'pets.yaml': 'path: ../datasets/pets\ntrain: [images/train]\nval: images/val\ntest:\n'
        'names:\n  0: cat\n  1: dog\n  2: unused'
    },
    yolo_lists=FLAT
    | make_yolo(ALL, 'labels/')
    | {'a.txt': ''.join(f'./images/{x}.jpg\n' for x in TRAIN), 'b.txt': 'data/images/v1.jpg'}
    | {'data.yaml': 'path: ./\ntrain: a.txt\nval: b.txt\nnames: [cat, dog]'},
    yolo_classes_file=ULTRALYTICS | {'classes.txt': 'cat\r\ndog\r\n'},
    darknet=make_images(ALL, 'obj/')
    | make_yolo(ALL, 'obj/')
    | {'obj.names': 'cat\ndog'}
    | make_splits(lambda tags, x: {f'{x}.txt': ''.join(f'data/obj/{k}.jpg\n' for k in tags)}),
    yolo_beside_equal_coco=ROBOFLOW_YOLO
    | {'data.yaml': 'train: train/images\nval: valid/images\nnames: [cat, dog]'}
    | make_splits(lambda tags, x: {f'annotations/{x}.json': make_coco(tags)}),
    hugging_face_objects=SPLIT_IMAGES
    | make_splits(
        lambda tags, split: {
            f'{split}/metadata.jsonl': make_json_lines(
                tags, lambda k, v: dict(file_name=k, objects=dict(bbox=[[0] * 4], category=v))
            )
        }
    ),
    hugging_face_csv=SPLIT_IMAGES
    | make_splits(lambda tags, x: {f'{x}/metadata.csv': make_table(tags, 'file_name,label')}),
    cvat_lists=FLAT
    | {'synsets.txt': 'cat\ndog\n', 'val.txt': 'v1.jpg 0', 'test.txt': 'e1.jpg 1'}
    | {'train.txt': 'p1.jpg 0\n"p2".jpg 1\np3.jpg 0 1\np4.jpg\n'},
    table_per_split=FLAT | make_splits(lambda tags, x: {f'{x}_labels.csv': make_table(tags)}),
    table_with_split_column=FLAT
    | {'a.csv': make_table(TRAIN, 'image,tags,split', suffix=',Train') + 'v1,cat,val\ne1,dog,test'},
    table_with_names_repeated_in_splits=SPLIT_IMAGES
    | {'test/p1.jpg': ''}
    | {'a.csv': make_table(TRAIN, 'image,tags,set', suffix=',train') + 'v1,cat,val\np1,dog,test'},
    table_with_split_flag=FLAT
    | {'a.csv': make_table(TRAIN, 'fname,labels,is_valid', suffix=',False') + 'v1,cat,True'},
    table_with_split_directories=SPLIT_IMAGES | {'tags.csv': make_table(ALL)},
    table_with_split_lists=FLAT | LISTS | {'tags.csv': make_table(ALL)},
    table_with_validation_boxes=FLAT
    | {'tags.csv': make_table(TRAIN | VAL), 'val.json': make_coco(VAL)},
    voc_image_sets=make_images(ALL, 'JPEGImages/')
    | make_voc(ALL, 'Annotations/')
    | {f'ImageSets/Main/{name}': text for name, text in LISTS.items()}
    | {'ImageSets/Main/trainval.txt': '\n'.join(TRAIN | VAL), 'ImageSets/Layout/val.txt': 'p1'},
    class_directories=make_splits(lambda tags, x: make_class_directories(tags, f'{x}/')),
    class_directories_in_images=make_splits(
        lambda tags, x: make_class_directories(tags, f'pets/images/{x}_set/')
    ),
    class_directories_beside_validation=make_class_directories(TRAIN)
    | make_class_directories(VAL, 'val/')
    | make_images(TEST, 'test/'),
    class_directories_with_split_table=make_class_directories(ALL)
    | {'splits.csv': make_table(dict.fromkeys(TRAIN, ['train']) | dict(v1=['val']), 'image,split')},
    sidecars=SPLIT_IMAGES
    | make_splits(lambda tags, x: {f'{x}/{k}.jpg.xmp': make_xmp(v) for k, v in tags.items()}),
)


@pytest.mark.parametrize('name', SPLIT_LAYOUTS)
def test_splits_are_honoured(tmp_path, name):
    root = write_files(tmp_path, SPLIT_LAYOUTS[name])
    assert read_tags(root) == TRAIN
    assert read_tags(root, held_out=True, test_mode=True) == VAL


ALBUMS = make_images(['p1', 'p2'], '2025/') | make_images(['p3', 'p4'], '2026/')
CLASS_DIRECTORIES = make_class_directories(TRAIN)
UPLOAD = '/data/upload/3/0a1b2c3d-{}.jpg'
OLD_VOC_EXPORT = (
    '<annotation>\n  <folder>cat</folder>\n  <filename>p1.jpg</filename>\n  <size>\n'
    '    <width>64</width>\n    <height>48</height>\n    <depth>3</depth>\n  </size>\n  <object>\n'
    '    <name>dog</name>\n    <pose>Unspecified</pose>\n    <truncated>0</truncated>\n'
    '    <difficult>0</difficult>\n    <bndbox>\n      <xmin>1</xmin>\n      <ymin>1</ymin>\n'
    '      <xmax>9</xmax>\n      <ymax>9</ymax>\n    </bndbox>\n  </object>\n</annotation>\n'
)
WRONG = dict.fromkeys(TRAIN, ['dog'])
VOC_MARK = '<source><annotation>mmllocnet</annotation></source>'
YOLO_MARK = 'generator: mmllocnet\ntrain: train.txt\nval: val.txt\nnames: [cat, dog]'

UNSPLIT_LAYOUTS = dict(
    label_studio_csv=ALBUMS
    | {
        'project-1.csv': 'annotation_id,annotator,animals,id,image,lead_time\n'
        f'1,1,cat,1,{UPLOAD.format("p1")},1.5\n1,1,dog,2,/data/local-files/?d=a%5C%702.jpg,2\n'
        '1,1,"{""choices"": [""cat"", ""dog""]}",3,https://example.org/p3.jpg?key=1,1\n'
        '1,1,,4,s3://bucket/p4.jpg,1'
    },
    label_studio_json_min=ALBUMS
    | {
        'export.json': json.dumps(
            [
                dict(image=UPLOAD.format(k), label=[dict(x=1, rectanglelabels=[x]) for x in v])
                for k, v in TRAIN.items()
            ],
            indent=1,
        )
    },
    label_studio_json=ALBUMS
    | {
        'export.json': json.dumps(
            [
                dict(
                    annotations=[dict(id=1, result=[dict(from_name='a', value=dict(choices=v))])],
                    data=dict(image=UPLOAD.format(k)),
                )
                for k, v in TRAIN.items()
            ]
        )
    },
    label_studio_coco=ALBUMS
    | {'result.json': make_coco(TRAIN, '..\\..\\media\\upload\\4\\{}.jpg')},
    label_studio_yolo=make_images(TRAIN, 'images/')
    | make_yolo(TRAIN, 'labels/', name='0a1b2c3d-{}.txt')
    | {'classes.txt': 'cat\ndog', 'notes.json': '{"categories": [{"id": 0, "name": "cat"}]}'},
    table_under_another_name=ALBUMS | {'my labels.tsv': make_table(TRAIN).replace(',', '\t')},
    table_beside_equal_directories=CLASS_DIRECTORIES
    | {'a.csv': make_table(TRAIN).replace('p3', 'cat/p3')},
    text_table=ALBUMS | {'labels.txt': make_table(TRAIN, 'file,species').replace(',', '\t')},
    id_column=ALBUMS
    | {'a.csv': make_table(TRAIN, 'Id,Label', '{}'), 'b.csv': 'id,label\n0,cat\n1,dog'},
    default_table_wins=ALBUMS
    | {'tags.csv': make_table(TRAIN), 'a.csv': make_table(WRONG), 'a.json': make_coco(WRONG)},
    coco_wins_over_voc=ALBUMS | {'a.json': make_coco(TRAIN)} | make_voc(WRONG, 'xml/'),
    train_file_wins=ALBUMS | {'train.json': make_coco(TRAIN), 'all.json': make_coco(WRONG)},
    only_split_is_trained_on=make_images(TRAIN, 'test/') | {'val.json': make_coco(TRAIN)},
    kaggle=SPLIT_IMAGES
    | {'train.csv': make_table(TRAIN), 'sample_submission.csv': make_table(TEST)}
    | {'test.csv': 'image,width\ne1,64'},
    class_index_column=ALBUMS
    | {'a.csv': 'image,class_name,label\np1,cat,7\np2,dog,0\np3,cat,7\np3,dog,0\np4,,'},
    presence_column=ALBUMS
    | {
        'a.csv': 'image,class_name,label\n'
        + ''.join(f'{k},{x},{int(x in v)}\n' for k, v in TRAIN.items() for x in CLASSES)
    },
    yolo_validates_on_training_images=make_images(TRAIN, 'images/')
    | make_yolo(TRAIN, 'labels/')
    | {'data.yaml': 'train: images\nval: images\nnames: [cat, dog]'},
    cvat_no_label={k.replace('_none', 'no_label'): v for k, v in CLASS_DIRECTORIES.items()},
    hierarchical_sidecars=ALBUMS
    | {
        name.replace('.jpg', '.xmp'): make_xmp(
            [f'animals|{x}' for x in TRAIN[stem]], 'lr:hierarchicalSubject'
        )
        for name, stem in ALBUMS.items()
    },
    one_stray_keyword=CLASS_DIRECTORIES | {'cat/p1.xmp': make_xmp(['stock'])},
    unrelated_files=CLASS_DIRECTORIES
    | {
        'deep.json': '{"images": [' + '[' * 100_000 + ']' * 100_000 + ']}',
        'deep list.json': '[{"image": ' + '[' * 100_000 + ']' * 100_000 + '}]',
        'lines.json': '{"loss": 1}\n{"loss": 2}\n',
        'downloads.jsonl': make_json_lines(TRAIN, lambda k, v: dict(file=k, status=len(v))),
        'binary.json': b'\xff\xfe\x00',
        'prices.csv': 'item,price\ncat,3',
        'sizes.csv': 'image,width,author\np1.jpg,64,A\np2.jpg,64,A\np4.jpg,32,B',
        'README.txt': 'p1.jpg is by A.',
        'broken.xml': '<settings>',
    },
    coco_export=CLASS_DIRECTORIES | {'train.json': make_coco(WRONG, info=MARK, score=0.9)},
    coco_export_with_full_scores=CLASS_DIRECTORIES
    | {'a.json': make_coco(WRONG, info=MARK, score=1)},
    voc_export=CLASS_DIRECTORIES | make_voc(WRONG, 'export/', source=VOC_MARK),
    old_voc_export=CLASS_DIRECTORIES | {'cat/p1.xml': OLD_VOC_EXPORT},
    yolo_export=CLASS_DIRECTORIES
    | make_images(WRONG, 'export/images/')
    | make_yolo(WRONG, 'export/labels/')
    | {'export/train.txt': './images/p1.jpg\n./images/p2.jpg\n./images/p3.jpg\n'}
    | {'export/val.txt': './images/p4.jpg\n', 'export/data.yaml': YOLO_MARK},
    yolo_export_without_images=CLASS_DIRECTORIES
    | make_yolo({'p1': ['dog']}, 'export/labels/')
    | {'export/data.yaml': 'generator: mmllocnet\nnames: [cat, dog]'},
    old_yolo_export=CLASS_DIRECTORIES
    | {'classes.txt': 'cat\ndog\n', 'labels/cat/p1.txt': '1' + ' 0.500000' * 4 + '\n'},
)


@pytest.mark.parametrize('name', UNSPLIT_LAYOUTS)
def test_tags_are_read_without_a_held_out_split(tmp_path, name):
    root = write_files(tmp_path, UNSPLIT_LAYOUTS[name])
    assert read_tags(root) == read_tags(root, held_out=True) == TRAIN


def test_embedded_keywords_are_tags(tmp_path):
    files = {
        f'{k}.webp': encode_image(format='WEBP', xmp=make_xmp(v).encode()) for k, v in TRAIN.items()
    }
    assert read_tags(write_files(tmp_path, files)) == TRAIN


def test_description_names_the_layout_and_splits(tmp_path):
    dataset = FolderTagDataset(data_root=write_files(tmp_path, SPLIT_LAYOUTS['roboflow_yolo']))
    expected = 'a YOLO dataset (data.yaml): 4 images to train, 1 held out, 2 classes'
    assert dataset.description == expected


def test_unused_labels_are_noted(tmp_path):
    dataset = FolderTagDataset(
        data_root=write_files(tmp_path, UNSPLIT_LAYOUTS['default_table_wins'])
    )
    assert dataset.notes == [
        'Not used: a COCO dataset (a.json). To use it, pass --layout a.json.',
        'Not used: a tag table (a.csv). To use it, pass --layout a.csv.',
    ]


@pytest.mark.parametrize('prefix', ['', 'images/', 'train/'])
@pytest.mark.parametrize('classes', [['bus', 'car', 'train'], ['invalid', 'valid']])
def test_a_class_may_be_named_like_a_split(tmp_path, prefix, classes):
    tags = {name: [name] for name in classes}
    assert read_tags(write_files(tmp_path, make_class_directories(tags, prefix))) == tags


def test_upload_names_match_the_original_files(tmp_path):
    table = make_table({'my_cat_1': ['cat'], 'caf%C3%A9': ['dog']}, name=UPLOAD)
    root = write_files(tmp_path, make_images(['my cat (1)', 'café']) | {'a.csv': table})
    assert read_tags(root) == {'my cat (1)': ['cat'], 'café': ['dog']}


@pytest.mark.parametrize(
    'files, layouts',
    [
        (ALBUMS | {'a.csv': make_table(TRAIN), 'b.csv': make_table(WRONG)}, ('a.csv', 'b.csv')),
        (ALBUMS | {'a.json': make_coco(TRAIN), 'b.csv': make_table(WRONG)}, ('a.json', 'b.csv')),
        (
            CLASS_DIRECTORIES | {'a.csv': make_table({'p1': ['dog'], 'p2': ['cat'], 'p4': []})},
            ('directories', 'a.csv'),
        ),
        (CLASS_DIRECTORIES | make_voc({'p1': ['cat']}, 'cat/'), ('directories', 'voc')),
        (
            CLASS_DIRECTORIES | {f'{name}.xmp': make_xmp(['pet']) for name in CLASS_DIRECTORIES},
            ('directories', 'keywords'),
        ),
    ],
)
def test_two_readings_are_refused_and_can_be_chosen(tmp_path, files, layouts):
    root = write_files(tmp_path, files)
    with pytest.raises(InputError, match='two readings') as error:
        read_tags(root)
    assert all(f'--layout {layout}' in str(error.value) for layout in layouts)
    assert read_tags(root, layout=layouts[0]) == TRAIN != read_tags(root, layout=layouts[1])


def test_a_chosen_file_brings_its_other_splits(tmp_path):
    files = SPLIT_LAYOUTS['table_per_split'] | {'tags.csv': make_table(WRONG)}
    root = write_files(tmp_path, files)
    assert read_tags(root, layout='train_labels.csv') == TRAIN
    assert read_tags(root, layout=root / 'train_labels.csv', held_out=True) == VAL
    with pytest.raises(InputError, match='neither a label file nor one of coco, voc'):
        read_tags(root, layout='yoloo')


@pytest.mark.parametrize(
    'files, cause',
    [
        (
            {'a.csv': make_table(TRAIN, 'image,animal') + 'p4,dog'},
            'if the column "animal" lists tags',
        ),
        ({'a.csv': make_table(TRAIN, header='')}, 'a.csv appears to label'),
        ({'a.csv': make_table(TRAIN, name='other_{}.jpg')}, 'lists none of the images'),
        ({'a.csv': 'image,tags'}, 'lists none of the images'),
        ({'labels.csv': ''}, 'labels.csv appears to label'),
        ({'a.csv': make_table(TRAIN).encode('utf-16')}, 'not UTF-8'),
        ({'a.json': json.dumps({'p1.jpg': ['cat']})}, 'a.json appears to label'),
        ({'a.json': make_coco(TRAIN)[:-9]}, 'a.json: not valid JSON'),
        ({'cat/p1.json': '{"shapes": [{"label": "cat"}]}'}, 'p1.json appears to label'),
        ({'labels.xlsx': b'PK'}, 'labels.xlsx appears to label'),
        (make_yolo({'p1': ['cat']}, 'cat/'), 'YOLO labels need class names'),
    ],
)
def test_unreadable_labels_beside_class_directories_are_refused(tmp_path, files, cause):
    root = write_files(tmp_path, CLASS_DIRECTORIES | files)
    with pytest.raises(InputError, match=f'(?s){cause}.*--layout directories'):
        read_tags(root)
    assert read_tags(root, layout='directories') == TRAIN


@pytest.mark.parametrize(
    'files, cause',
    [
        ({'a.json': make_coco(TRAIN).replace('dog', 'Cat')}, 'ids 0 .* and 1 .* same name'),
        ({'a.csv': 'image,class_name,label\np1,cat,1\np1,dog,0'}, 'could be the index'),
        ({'a.csv': 'image,tags,split\np1,cat,train\np2,dog,later'}, '"later" under "split"'),
        ({'val.csv': make_table(VAL), 'test.csv': make_table(TEST)}, 'no training images'),
        (
            {'classes.txt': 'cat'} | make_yolo(TRAIN, 'labels/'),
            'line 1: classes.txt has no class 1',
        ),
        ({'classes.txt': 'cat\ndog'} | make_yolo(TRAIN, 'labels/', '8 8 9 9'), 'fractions'),
        ({'data.yaml': 'train: images\nnames: [cat]'}, '"train: images" has no label files'),
        ({'val.csv': make_table(VAL), 'train/1.jpg': ''}, 'no training images'),
        ({'cat/1.jpg': ''}, '"images" is beside other directories'),
    ],
)
def test_ambiguous_labels_are_refused(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read_tags(write_files(tmp_path, FLAT | files))


@pytest.mark.parametrize(
    'header, cells',
    [
        ('tags', ['haze primary water', 'clear primary', 'cloudy']),
        ('tags', ['cat', 'dog', 'cat haze']),
        ('label', ['cat haze', 'dog clear', 'cat dog haze']),
        ('label', ['cat haze', 'dog haze', 'cat clear', 'dog clear']),
    ],
)
def test_space_separated_tags_are_refused_until_chosen(tmp_path, header, cells):
    tags = {stem: cell.split() for stem, cell in zip(TRAIN, cells)}
    table = make_table(tags, f'image,{header}', separator=' ')
    root = write_files(tmp_path, ALBUMS | {'tags.csv': table})
    with pytest.raises(InputError, match='--layout table-spaces'):
        read_tags(root)
    assert read_tags(root, layout='table-spaces') == {k: sorted(v) for k, v in tags.items()}


@pytest.mark.parametrize(
    'header, cells',
    [
        ('tags', ['brown bear', 'polar bear', 'traffic light']),
        ('tags', ['dog;hot dog', 'dog']),
        ('label', ['black swan', 'black tern', 'mute swan', 'common tern']),
    ],
)
def test_class_names_may_contain_spaces(tmp_path, header, cells):
    tags = {stem: cell.split(';') for stem, cell in zip(TRAIN, cells)}
    root = write_files(tmp_path, ALBUMS | {'tags.csv': make_table(tags, f'image,{header}')})
    assert read_tags(root) == tags


def test_a_class_index_column_of_zeros_and_ones_gives_no_classes(tmp_path):
    root = write_files(
        tmp_path, ALBUMS | {'tags.csv': 'image,class_name,label\np1,cat,1\np2,dog,0'}
    )
    assert read_tags(root) == {'p1': ['cat'], 'p2': ['dog']}


def test_a_table_past_the_limit_is_refused(tmp_path):
    with open(write_files(tmp_path, ALBUMS) / 'tags.csv', 'wb') as file:
        file.truncate(51 * 10**6)
    with pytest.raises(InputError, match='limit of 50 MB'):
        read_tags(tmp_path)


CAT = {'p1': ['cat']}


@pytest.mark.parametrize(
    'files, is_ground_truth',
    [
        ({'a.json': make_coco(CAT, info=MARK, score=1)}, False),
        ({'train.json': make_coco(CAT, score=0.5)}, False),
        ({'train.json': make_coco(CAT, info=MARK, score=1)}, True),
        ({'a.json': make_coco(CAT, score=1)}, True),
        (make_voc(CAT, source=VOC_MARK), False),
        ({'p1.xml': OLD_VOC_EXPORT.replace('dog', 'cat')}, False),
        (
            {'data.yaml': YOLO_MARK, 'train.txt': 'images/train/p1.jpg'}
            | make_yolo(CAT, 'labels/train/'),
            False,
        ),
        ({'classes.txt': 'cat'} | make_yolo(CAT, 'labels/train/', '.5 .5 .5 .5 0.9'), False),
    ],
)
def test_predictions_give_tags_but_no_ground_truth(tmp_path, files, is_ground_truth):
    root = write_files(tmp_path, {'images/train/p1.jpg': encode_image()} | files)
    assert read_tags(root) == CAT
    assert (FolderTagDataset(data_root=root).get_ground_truth(0) is not None) == is_ground_truth


@pytest.mark.parametrize(
    'values, option',
    [
        ('0.25 0.5 0.25 0.5', ''),
        ('0.125 0.25 0.375 0.5 0.25 0.75', ''),
        ('0.25 0.5 0.25 0.5 0.9 0.9 2', 'kpt_shape: [1, 3]'),
    ],
)
def test_yolo_boxes_are_fractions_of_the_upright_image(tmp_path, values, option):
    files = {'images/p1.jpg': encode_image((48, 64), 6)} | make_yolo(CAT, 'labels/', values)
    root = write_files(tmp_path, files | {'data.yaml': f'train: images\nnames: [no]\n{option}'})
    dataset = FolderTagDataset(data_root=root)
    assert dataset.metainfo['classes'] == ('no',)
    assert dataset.get_ground_truth(0)[0]['bbox'] == [8, 12, 24, 36]


@given(st.integers(5, 8), st.integers(1, 3), st.integers(0, 40), st.integers(0, 20))
def test_boxes_in_the_stored_frame_land_on_their_pixels(tmp_path_factory, orientation, scale, x, y):
    image = Image.new('L', (64 * scale, 48 * scale))
    image.paste(255, [value * scale for value in (x, y, x + 16, y + 20)])
    image.getexif()[ExifTags.Base.Orientation] = orientation
    files = {
        'p1.jpg': encode_image(image.size, orientation),
        'a.json': make_coco(CAT, box=(x, y, 16, 20)),
    }
    dataset = FolderTagDataset(data_root=write_files(tmp_path_factory.mktemp('rotated'), files))
    assert dataset.get_ground_truth(0)[0]['bbox'] == list(ImageOps.exif_transpose(image).getbbox())


def write_voc_and_coco(root, image):
    files = {'JPEGImages/p1.jpg': image, 'ImageSets/Main/train.txt': 'p1'}
    write_files(root / 'VOC2007', files | make_voc(CAT, 'Annotations/'))
    write_files(root, {'a.json': make_coco(CAT, 'VOC2007/JPEGImages/{}.jpg')})


DATASETS = [
    (FolderTagDataset, dict(layout='voc')),
    (FolderTagDataset, dict(layout='coco')),
    (VOCTagDataset, {}),
    (CocoTagDataset, dict(ann_file='a.json')),
]


@pytest.mark.parametrize('dataset_class, options', DATASETS)
def test_boxes_follow_a_resized_image(tmp_path, dataset_class, options):
    write_voc_and_coco(tmp_path, encode_image((32, 24)))
    dataset = dataset_class(data_root=tmp_path, **options)
    assert dataset.get_ground_truth(0)[0]['bbox'] == [4, 2, 12, 12]


@pytest.mark.parametrize('dataset_class, options', DATASETS)
def test_another_aspect_ratio_is_refused(tmp_path, dataset_class, options):
    write_voc_and_coco(tmp_path, encode_image((48, 64)))
    with pytest.raises(InputError, match='declare 64x48, but the image is 48x64'):
        dataset_class(data_root=tmp_path, **options)


def test_a_resized_image_is_refused_where_the_evaluator_reads_the_file(tmp_path):
    write_voc_and_coco(tmp_path, encode_image((32, 24)))
    with pytest.raises(InputError, match='which the evaluator reads too'):
        CocoTagDataset(data_root=tmp_path, ann_file='a.json', test_mode=True)
