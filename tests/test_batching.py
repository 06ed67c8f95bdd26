"""A batch gives what its images give singly, in a fixed number of operators."""

from collections import Counter

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.dataset import Compose, pseudo_collate
from mmengine.optim import build_optim_wrapper
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from toy import DEVICES, make_dense_toy_config, make_pseudo_labels, make_toy_config, paint

from mmllocnet.datasets import (
    FolderTagDataset,
    RepeatingSampler,
    SimilarShapeBatchSampler,
    build_pipeline,
)
from mmllocnet.models.head_inputs import make_head_samples

SIZES = [(128, 96), (96, 128), (160, 80)]


def build_model(make_config=make_toy_config, **options):
    torch.manual_seed(0)
    return MODELS.build(make_config('.', '.', model__num_classes=3, **options).model).eval()


def load_items(count, steps=()):
    pipeline = make_toy_config('.', '.').train_dataloader.dataset.pipeline
    pipeline = Compose(build_pipeline([*pipeline[:-1], *steps, pipeline[-1]]))
    images = (paint([[9, 9, 70 - i, 70]], ['red'], SIZES[i % 3]) for i in range(count))
    return [pipeline(dict(img=np.array(x), tags=[0], num_classes=3)) for x in images]


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('phase', [1, 2])
@pytest.mark.parametrize(
    'make_config, neck',
    [
        *((make_toy_config, neck) for neck in ({}, dict(kernel_size=3), dict(normalize=True))),
        (make_dense_toy_config, {}),
    ],
)
def test_a_batch_of_several_shapes_scores_as_its_images_do_singly(device, phase, make_config, neck):
    model = build_model(make_config, model__neck=neck)
    model.set_phase(phase)

    def score(items):
        return model(**model.data_preprocessor(pseudo_collate(items)), mode='tensor')

    expected = [score([item])[0] for item in load_items(3)]
    model.to(device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(list(score(load_items(3))), expected, atol=1e-5, rtol=1e-3)


def test_a_batch_s_loss_is_the_mean_of_its_images():
    model, items = build_model(), load_items(2)

    def compute_loss(items):
        return model(**model.data_preprocessor(pseudo_collate(items)), mode='loss')['loss_tags']

    assert_close(compute_loss(items), (compute_loss(items[:1]) + compute_loss(items[1:])) / 2)


def test_boxes_outside_a_crop_do_not_reach_a_head():
    model, (item,) = build_model(), load_items(1)
    sample = item['data_samples']
    sample.view, sample.gt_instances = 0, make_pseudo_labels()
    sample.proposals = make_pseudo_labels().cat([make_pseudo_labels()] * 2)
    sample.proposals.bboxes[1] += 70
    sample.set_metainfo(dict(homography_matrix=np.array([[1, 0, -75], [0, 1, 0], [0, 0, 1]])))
    batch = model.data_preprocessor(pseudo_collate([item]))
    (result,) = make_head_samples(model.feature_extractor(*batch.values()), [sample])
    assert result.proposals.bboxes.tolist() == [[4, 79, 65, 96]] and not len(result.gt_instances)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_transfer = function is torch.ops.aten._to_copy.default and 'device' in kwargs
        self.counts['transfer' if is_transfer else function] += 1
        return function(*args, **(kwargs or {}))


# torch 2.1 has no meta kernel for the backward pass of embedding_bag.
@pytest.mark.parametrize('device', ['cpu', *['meta'] * (torch.__version__ >= (2, 2))])
@pytest.mark.parametrize(
    'make_config, optimizer_type, phase',
    [
        (make_toy_config, 'AdamW', 1),
        (make_toy_config, 'AdamW', 2),
        (make_dense_toy_config, 'MLLocNetMuon', 2),
    ],
)
def test_operators_and_transfers_of_a_step_do_not_grow_with_the_batch(
    make_config, optimizer_type, phase, device
):
    """The meta device has no values, so whatever would wait for a GPU fails on it."""
    model, counts = build_model(make_config), []
    batch = model.data_preprocessor(pseudo_collate(load_items(9)))
    features = model.feature_extractor(*batch.values()).images
    model.to(device).train()
    for batch_size in (3, 9):
        items = [item for _ in range(model.num_views) for item in load_items(batch_size)]
        for index, item in enumerate(items):
            item['inputs'], sample = item['inputs'][:, :0, :0], item['data_samples']
            sample.features = features[index % batch_size]
            if phase == 2:
                sample.view, sample.gt_instances = index // batch_size, make_pseudo_labels()
        optimizer = build_optim_wrapper(model, dict(optimizer=dict(type=optimizer_type, lr=1e-3)))
        with OperatorCounter() as counter:
            model.train_step(pseudo_collate(items), optimizer)
        counts.append(counter.counts)
    assert counts[0] == counts[1] and (counts[0]['transfer'] > 0) == (device == 'meta')


def test_batches_hold_images_of_one_shape_and_no_image_twice(tmp_path):
    for index in range(16):
        (tmp_path / f'class {index % 4 // 2}').mkdir(exist_ok=True)
        image = paint([[0, 0, 9 + index, 9]], ['red'], SIZES[index % 2])
        image.save(tmp_path / f'class {index % 4 // 2}/{index:02d}.png')
    dataset = FolderTagDataset(data_root=tmp_path)
    sampler = RepeatingSampler(dataset, min_samples=50, seed=0)
    batches = list(SimilarShapeBatchSampler(sampler, 4))
    assert sorted(sum(batches, [])) == sorted(sampler) and len(batches) == 13
    for batch in batches[:-1]:
        assert len(set(batch)) == 4 and len({index % 2 for index in batch}) == 1
