import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import random_tensor
from toy import paint

from mmllocnet import InputError
from mmllocnet.datasets import GenerateProposals, LoadUprightImage
from mmllocnet.ops import iou
from mmllocnet.proposals import EdgeBoxes, MergeTree
from mmllocnet.proposals.merge_tree import _merge_cells

GENERATORS = [dict(type='EdgeBoxes', max_boxes=100), dict(type='SelectiveSearch')]


def propose(generator, pixels):
    return GenerateProposals(generator, long_side=160)(LoadUprightImage()(dict(img=pixels)))[
        'proposals'
    ]


@pytest.mark.parametrize('generator', GENERATORS)
def test_a_painted_square_is_proposed_in_original_pixels(generator):
    box = [300, 80, 560, 280]
    proposals = propose(generator, np.asarray(paint([box], ['red'], (640, 400))))
    assert iou(torch.tensor([box]).float(), proposals).max() > 0.8


@pytest.mark.parametrize('generator', GENERATORS)
@pytest.mark.parametrize('shape', [(1, 1), (20, 20), (20, 900)])
def test_blank_and_tiny_pictures_get_the_whole_picture(generator, shape):
    assert propose(generator, np.zeros(shape, np.uint8))[-1].tolist() == [0, 0, *shape[::-1]]


def test_proposals_are_computed_once_for_each_picture_and_settings(monkeypatch):
    calls, compute = [], EdgeBoxes.generate_scored
    monkeypatch.setattr(
        EdgeBoxes, 'generate_scored', lambda *args: calls.append(1) or compute(*args)
    )
    first, second = (np.asarray(paint([[9, 9, 70, 70]], [name])) for name in ('green', 'blue'))
    for pixels, count in ((first, 7), (first, 7), (second, 7), (first, 8)):
        propose(dict(type='EdgeBoxes', max_boxes=count), pixels)
    assert len(calls) == 3


def test_a_bad_edge_model_is_named(tmp_path):
    with pytest.raises(InputError, match='model.yml.gz: no such'):
        EdgeBoxes(edge_model=str(tmp_path / 'model.yml.gz'))


def plain_merges(cells, width, ward):
    """Greedy merging, with every cost computed afresh from the members."""
    groups, merged = [[i] for i in range(len(cells))], []

    def cost(a, b):
        if not any(
            abs(i - j) == width or (abs(i - j) == 1 and i // width == j // width)
            for i in a
            for j in b
        ):
            return np.inf
        if ward:
            return ((cells[a].mean(0) - cells[b].mean(0)) ** 2).sum() * len(a) * len(b) / len(a + b)
        return 1 - (cells[a] @ cells[b].T).mean()

    while len(groups) > 1:
        a, b = min(((a, b) for a in groups for b in groups if a < b), key=lambda pair: cost(*pair))
        groups = [group for group in groups if group not in (a, b)] + [a + b]
        y, x = np.divmod(a + b, width)
        merged.append([x.min(), y.min(), x.max() + 1, y.max() + 1])
    return merged


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_the_merge_kernel_equals_plain_merging(height, width, ward, seed):
    cells = torch.nn.functional.normalize(random_tensor(height * width, 5, seed=seed)).numpy()
    assert _merge_cells(cells.copy(), width, ward).tolist() == plain_merges(cells, width, ward)


def test_the_merge_tree_proposes_a_patch_of_like_cells():
    features = 0.1 * random_tensor(6, 8, 10)
    features[0, 2:6, 5:9] += 3
    features[1] += 1
    proposals = MergeTree()([features])
    assert iou(torch.tensor([[0.5, 0.25, 0.9, 0.75]]), proposals).max() > 0.999
    assert 0 <= proposals.min() <= proposals.max() <= 1
