"""Painted squares, and a backbone that sees only colour: enough to train in seconds."""

from pathlib import Path

import numpy as np
import torch
from mmengine.structures import InstanceData
from PIL import Image
from torch import nn

from mmllocnet import load_config
from mmllocnet.utils.coco import CocoFile

from mmdet.registry import MODELS  # isort: skip

REPO = Path(__file__).parents[1]
CUSTOM = REPO / 'configs/ml_locnet/ml-locnet_dinov2-s_custom.py'
ROI_CUSTOM = CUSTOM.with_name('ml-locnet_dinov2-s-roi_custom.py')
DEVICES = ['cpu', *['cuda'] * torch.cuda.is_available()]
COLOURS = {'blue': (30, 30, 230), 'green': (30, 230, 30), 'red': (230, 30, 30)}


@MODELS.register_module()
class ColourBackbone(nn.Module):
    def __init__(self, seed=0, stride=8):
        super().__init__()
        self.stride = stride
        weight = torch.randn(3, 32, 3, 1, 1, generator=torch.Generator().manual_seed(seed))
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, images):
        colours = nn.functional.avg_pool2d(images, self.stride)
        return [nn.functional.conv2d(colours, weight).sin() for weight in self.weight * 0.6]


def paint(boxes, names, size=(128, 96)):
    image = Image.new('RGB', size, (120, 120, 120))
    for box, name in zip(boxes, names):
        image.paste(COLOURS[name], tuple(box))
    return image


def make_pseudo_labels():
    return InstanceData(
        bboxes=torch.tensor([[9.0, 9, 70, 70]]), labels=torch.tensor([0]), scores=torch.ones(1)
    )


def make_squares(root, split, count, seed):
    rng, coco = np.random.default_rng(seed), CocoFile(list(COLOURS), is_ground_truth=True)
    (root / split).mkdir(parents=True)
    for index in range(count):
        labels, boxes = np.roll(np.arange(3), index)[: (1, 2, 1, 2, 0)[index % 5]], []
        for column in range(len(labels)):
            width, height = rng.integers(32, 50, 2).tolist()
            x, y = 64 * column + int(rng.integers(60 - width)), int(rng.integers(96 - height))
            boxes.append([x, y, x + width, y + height])
        name = f'{split}/{index:02d}.png'
        paint(boxes, [list(COLOURS)[label] for label in labels]).save(root / name)
        coco.add(name, (96, 128), boxes, labels, np.ones(len(labels)))
    coco.write(root / f'{split}.json')


def make_toy_config(root, work_dir, **options):
    """The RoI recipe with a tiny model and a short schedule. `a__b` is the key `a.b`."""
    small = {
        'model.neck.out_channels': 48,
        'model.neck.dropout': 0.0,
        'model.view_head.encoder.fc_channels': [64],
        'optim_wrapper.optimizer.lr': 1e-2,
        'train_cfg.round_epochs': [2, 1],
        # A piece of a flat square looks like the whole, and would be labelled as a second one.
        'train_cfg.consensus.score_ratio': 1.0,
        'model.view_head.sampler.min_weight': 0.5,
        # For the same reason, a piece would outscore its square in some runs.
        'model.test_cfg.area_exponent': 0.3,
    }
    return _load_toy_config(ROI_CUSTOM, root, work_dir, small, options)


def make_dense_toy_config(root, work_dir, **options):
    """The same for the dense recipe."""
    small = {
        'auto_resolution': None,
        'model.neck.out_channels': 24,
        'model.view_head.feat_channels': 24,
        'model.view_head.depth': 2,
        'optim_wrapper.optimizer.lr': 2e-2,
        'train_cfg.phase_one_epochs': 1,
        'train_cfg.round_epochs': [2, 1],
        'train_cfg.miner.prompts': None,
        'train_cfg.consensus.score_ratio': 1.0,
    }
    return _load_toy_config(CUSTOM, root, work_dir, small, options)


def _load_toy_config(path, root, work_dir, recipe_options, options):
    common_options = {
        'model.backbone': dict(_delete_=True, type='ColourBackbone'),
        'model.encoder.fc_channels': [32],
        'model.precision': 'fp32',
        'model.test_cfg.score_thr': 0.1,
        'train_dataloader.batch_size': 2,
        'train_dataloader.sampler.min_samples': 50,
        'default_hooks.checkpoint.max_keep_ckpts': -1,
        # Only the CPU repeats a run bit for bit.
        'device': 'cpu',
        'log_level': 'WARNING',
    }
    cfg = load_config(path, root, work_dir, {**common_options, **recipe_options})
    cfg.merge_from_dict({key.replace('__', '.'): value for key, value in options.items()})
    cfg.model.backbone.pop('_delete_', None)
    resize = dict(type='ResizeToPatches', num_patches=192, patch_size=8)
    cfg.train_dataloader.dataset.pipeline[1] = resize
    cfg.test_dataloader.dataset.pipeline[1] = resize
    cfg.tta_pipeline[1]['transforms'][0] = [resize, {**resize, 'num_patches': 300}]
    return cfg
