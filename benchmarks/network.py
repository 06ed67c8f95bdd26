"""Jobs on one image: the baseline's network built from our parts, the configs, and RoI pooling."""

from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import torch
import torchvision
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

import mmllocnet
from mmllocnet.apis.process import configure_process
from mmllocnet.engine.acceleration_hook import accelerate_detector
from mmllocnet.models import MLLocNet
from mmllocnet.ops import convert_to_rois, max_pool_rois

from .baseline import DEVICE, wait

from mmdet.structures import DetDataSample  # isort: skip  # Needs mmllocnet's stand-in for mmcv.

CONFIG_DIRECTORY = Path(__file__).parents[1] / 'configs'
WSDDN_CONFIG = 'wsddn/wsddn_vgg16_voc07.py'
BASELINE_BACKBONE = dict(dilate=False, frozen_stages=0, out_indices=[4])


def _build_job(
    directory: Path, config: str, region_count: int = 2000, class_count: int = 20, **overrides: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """A config, its accelerated model with random weights, and one image with two tags."""
    configure_process()
    options = {
        'model': dict(num_classes=class_count, **overrides),
        'model.backbone.pretrained': False,
    }
    cfg = mmllocnet.load_config(CONFIG_DIRECTORY / config, options=options)
    del cfg.model['type']
    model = MLLocNet(**cfg.model).to(DEVICE)
    accelerate_detector(model)
    image, boxes = torch.load(directory / 'step.pt')
    # Each further copy of the boxes is a little smaller.
    boxes = torch.cat([boxes * 0.9**i for i in range(-(-region_count // len(boxes)))])
    shape = tuple(image.shape[1:])
    sample = DetDataSample(
        metainfo=dict(ori_shape=shape, img_shape=shape, homography_matrix=np.eye(3)),
        tags=(torch.arange(class_count) < 2).float(),
        proposals=InstanceData(bboxes=boxes[:region_count]),
    )
    return cfg, model, dict(inputs=[image], data_samples=[sample])


def _prepare_step(cfg: Any, model: Any, batch: dict[str, Any]) -> Any:
    MMLogger.get_current_instance().setLevel('ERROR')
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)

    def run_step() -> None:
        model.train().train_step(batch, optimizer)
        wait()

    return run_step


def train_step(directory: Path, precision: str) -> Any:
    return _prepare_step(
        *_build_job(directory, WSDDN_CONFIG, backbone=BASELINE_BACKBONE, precision=precision)
    )


def forward(directory: Path) -> Any:
    _, model, batch = _build_job(directory, WSDDN_CONFIG, backbone=BASELINE_BACKBONE)
    model.eval()

    @torch.no_grad()
    def run_forward() -> None:
        data = model.data_preprocessor(batch)
        model(data['inputs'], data['data_samples'], mode='tensor')
        wait()

    return run_forward


def config_step(directory: Path, config: str, region_count: int, class_count: int) -> Any:
    """A step of phase one, and a detection, of an unmodified config."""
    cfg, model, batch = _build_job(directory, config, region_count, class_count)
    run_step = _prepare_step(cfg, model, batch)

    @torch.no_grad()
    def run_detection() -> None:
        model.eval().test_step(batch)
        wait()

    def measure_both() -> dict[str, float]:
        return dict(seconds=timeit(run_step, number=1), detect=timeit(run_detection, number=1))

    return measure_both


def roi_pool(directory: Path, use_ours: bool) -> Any:
    """Forward and backward in float32, on a map of conv5_3's size."""
    configure_process()
    image, boxes = torch.load(directory / 'step.pt')
    torch.manual_seed(0)
    height, width = (side // 16 for side in image.shape[1:])
    features = torch.randn(512, height, width, device=DEVICE).relu().requires_grad_()
    cells = boxes.to(DEVICE) / 16

    def pool_regions(use_ours: bool) -> torch.Tensor:
        if use_ours:
            return max_pool_rois(features[None], convert_to_rois([cells]), 7)
        return torchvision.ops.roi_pool(features[None], [cells], (7, 7)).flatten(2)

    assert torch.equal(pool_regions(True).transpose(1, 2), pool_regions(False))
    grad = torch.randn_like(pool_regions(use_ours))

    def run_pooling() -> None:
        torch.autograd.grad(pool_regions(use_ours), features, grad)
        wait()

    return run_pooling
