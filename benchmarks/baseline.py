"""The baseline: WSDDN on VGG16 in plain torchvision, in float32 with nothing frozen."""

from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


def wait() -> None:
    """Let a GPU finish, so that its work is timed."""
    if DEVICE == 'cuda':
        torch.cuda.synchronize()


class PlainWSDDN(nn.Module):
    def __init__(self, num_classes: int = 20) -> None:
        super().__init__()
        vgg = torchvision.models.vgg16()
        self.convs, self.fcs = vgg.features[:-1], vgg.classifier[:-1]
        self.fc8c, self.fc8r = nn.Linear(4096, num_classes), nn.Linear(4096, num_classes)

    def forward(self, image: Tensor, boxes: Tensor) -> Tensor:
        """A ``(3, H, W)`` uint8 image and ``(R, 4)`` boxes to ``(R, C)`` scores."""
        features = self.convs((image[None].to(DEVICE) - 115.0) / 58)
        pooled = torchvision.ops.roi_pool(features, [boxes.to(DEVICE)], (7, 7), 1 / 16)
        regions = self.fcs(pooled.flatten(1))
        return self.fc8c(regions).softmax(1) * self.fc8r(regions).softmax(0)


def train_step(directory: Path) -> Any:
    image, boxes = torch.load(directory / 'step.pt')
    tags = (torch.arange(20, device=DEVICE) < 2).float()
    model = PlainWSDDN().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, weight_decay=5e-4)

    def run_job() -> None:
        scores = model(image, boxes).sum(0).clamp(0, 1)
        nn.functional.binary_cross_entropy(scores, tags, reduction='sum').backward()
        optimizer.step()
        optimizer.zero_grad()
        wait()

    return run_job


def forward(directory: Path) -> Any:
    image, boxes = torch.load(directory / 'step.pt')
    model = PlainWSDDN().to(DEVICE).eval()

    @torch.no_grad()
    def run_job() -> None:
        model(image, boxes)
        wait()

    return run_job
