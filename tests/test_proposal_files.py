import os
import pickle

import numpy as np
import pytest
import scipy.io
from toy import paint

from mmllocnet import InputError
from mmllocnet.datasets import FolderTagDataset

NAMES = ['000004', '000007']
EXPECTED = [np.array([[10, 5, 120, 60], [0, 0, 128, 96]]), np.array([[3, 4, 100, 9]])]
MATLAB = [(boxes + [1, 1, 0, 0])[:, [1, 0, 3, 2]].astype(float) for boxes in EXPECTED]
INCLUSIVE = [(boxes - [0, 0, 1, 1]).astype(np.int16) for boxes in EXPECTED]
SCORES = [np.array([[0.5], [0.25]]), np.array([[0.125]])]
PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='GenerateProposals', generator=dict(type='EdgeBoxes')),
    dict(type='PackTagInputs'),
]


def make_cells(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def write_mat(root, **content):
    scipy.io.savemat(root / 'p.mat', {key: make_cells(items) for key, items in content.items()})
    return 'p.mat'


def write_mats(root, suffix, **content):
    (root / 'p').mkdir()
    for name, *arrays in zip(NAMES, *content.values()):
        scipy.io.savemat(root / f'p/{name}{suffix}.mat', dict(zip(content, arrays)))
    return 'p'


def write_pickle(root, content, protocol=2):
    (root / 'p.pkl').write_bytes(pickle.dumps(content, protocol))
    return 'p.pkl'


def load_proposals(root, name):
    (root / 'cat').mkdir()
    for index, stem in enumerate(NAMES):
        paint([[0, 0, 9, 9 + index]], ['red']).save(root / f'cat/{stem}.png')
    dataset = FolderTagDataset(data_root=root, proposal_file=name, pipeline=PIPELINE)
    return [dataset[index]['data_samples'].proposals for index in range(2)]


FORMATS = dict(
    edge_boxes=lambda root: write_mat(root, images=NAMES[::-1], boxes=MATLAB[::-1]),
    selective_search=lambda root: write_mat(root, boxes=MATLAB),
    mcg=lambda root: write_mats(root, '', boxes=MATLAB, scores=[1, 1]),
    fast_rcnn=lambda root: write_mats(root, '_boxes', boxes=INCLUSIVE),
    detectron=lambda root: write_pickle(root, dict(boxes=INCLUSIVE, indexes=[4, np.int64(7)])),
    detectron_new=lambda root: write_pickle(root, dict(boxes=INCLUSIVE, ids=NAMES), protocol=5),
    mmdet=lambda root: write_pickle(
        root, {f'cat/{n}.png': dict(bboxes=b) for n, b in zip(NAMES, EXPECTED)}
    ),
)


@pytest.mark.parametrize('name', FORMATS)
def test_each_format_gives_the_same_boxes(tmp_path, name):
    actual = load_proposals(tmp_path, FORMATS[name](tmp_path))
    assert [x.bboxes.tolist() for x in actual] == [boxes.tolist() for boxes in EXPECTED]
    assert 'scores' not in actual[0]


SCORED_FORMATS = dict(
    edge_boxes=lambda root: write_mat(
        root, images=NAMES[::-1], boxes=MATLAB[::-1], boxScores=SCORES[::-1]
    ),
    mcg=lambda root: write_mats(root, '', boxes=MATLAB, scores=SCORES),
    detectron=lambda root: write_pickle(root, dict(boxes=INCLUSIVE, ids=NAMES, scores=SCORES)),
    mmdet=lambda root: write_pickle(
        root, {f'cat/{n}.png': dict(bboxes=b, scores=s) for n, b, s in zip(NAMES, EXPECTED, SCORES)}
    ),
)


@pytest.mark.parametrize('name', SCORED_FORMATS)
def test_scores_stay_with_their_boxes(tmp_path, name):
    actual = load_proposals(tmp_path, SCORED_FORMATS[name](tmp_path))
    assert [x.bboxes.tolist() for x in actual] == [boxes.tolist() for boxes in EXPECTED]
    assert [x.scores.tolist() for x in actual] == [[0.5, 0.25], [0.125]]


@pytest.mark.parametrize('scores', [None, 0, [], [[], []], [[1, np.nan], ['a']]])
def test_a_file_with_placeholder_scores_gives_its_boxes(tmp_path, scores):
    actual = load_proposals(
        tmp_path, write_pickle(tmp_path, dict(boxes=INCLUSIVE, ids=NAMES, scores=scores))
    )
    assert [x.bboxes.tolist() for x in actual] == [boxes.tolist() for boxes in EXPECTED]
    assert not any('scores' in x for x in actual)


@pytest.mark.parametrize(
    'content, cause',
    [
        (dict(boxes=INCLUSIVE), '128 x 96 pixels, but boxes reach 95 x 127'),
        (dict(boxes=MATLAB * 2), '4 entries'),
        (dict(boxes=MATLAB, images=['000004', 'other']), '000007.png: no proposals'),
    ],
)
def test_boxes_that_do_not_fit_their_images_are_an_error(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_proposals(tmp_path, write_mat(tmp_path, **content))


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    with pytest.raises(InputError, match='mkdir is refused'):
        load_proposals(tmp_path, write_pickle(tmp_path, dict(boxes=[Payload()])))
    assert not (tmp_path / 'ran').exists()
