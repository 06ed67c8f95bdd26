"""From backbone features to views."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine.model import Sequential
from torch import Tensor, nn

from ..ops import BatchFeatures, ViewFeatures, pad_maps
from ..utils.errors import InputError
from .feature_extractor import probe_network

Config = dict[str, Any]


class ViewExtractor:
    """Builds the necks for a backbone, and runs them so that padding changes no value.

    Args:
        backbone: It is run once, for its channels and strides.
        necks: Configs of ordinary necks such as an FPN, then of at most one neck with ``views``.
            Without that one, the last map is the only view.

    Attributes:
        channels: Of each view.
        strides: The input pixels to a cell of each view.
    """

    def __init__(self, backbone: nn.Module, necks: Sequence[Config]) -> None:
        self.shared_neck, self.neck = Sequential(), None
        backbone.eval()
        channels, strides = probe_network(backbone)
        for config in necks:
            if self.neck is not None:
                raise InputError(f'{config["type"]} must come before the views in model.neck.')
            neck = MODELS.build(config, default_args=dict(in_channels=channels))
            if hasattr(neck, 'views'):
                self.neck = neck
            else:
                self.shared_neck.append(neck).eval()
                channels, strides = probe_network(lambda x: self.shared_neck(backbone(x)))
        backbone.train()
        self.shared_neck.train()

        if self.neck is None:
            self._taps, self.channels = [[len(strides) - 1]], channels[-1:]
        else:
            self._taps, self.channels = self.neck.views, self.neck.out_channels
        self.strides = [strides[taps[-1]] for taps in self._taps]
        # Zero padding is what a convolution assumes; resizing and statistics would see it.
        self._accepts_padding = not (
            len(self.shared_neck)
            or getattr(self.neck, 'normalize', False)
            or any(len({strides[level] for level in taps}) > 1 for taps in self._taps)
        )

    def __call__(self, features: BatchFeatures, views: Sequence[int]) -> list[ViewFeatures]:
        """The views with these indices."""
        if not features.is_padded:
            all_maps = self._run_necks(features, views)
            return [ViewFeatures(x, [(x.shape[2], x.shape[3])] * len(x)) for x in all_maps]
        if not self._accepts_padding:
            per_image = [self._run_necks(image, views) for image in features.unbind()]
            return [_stack_view(maps) for maps in zip(*per_image)]
        outputs = []
        for view, maps in zip(views, self._run_necks(features, views)):
            grid_shapes = [image.grid_shapes[self._taps[view][-1]] for image in features.images]
            outputs.append(ViewFeatures(maps, grid_shapes).zero_padding())
        return outputs

    def _run_necks(self, features: BatchFeatures, views: Sequence[int]) -> Sequence[Tensor]:
        feats = self.shared_neck(features[:]) if len(self.shared_neck) else features
        return [feats[-1]] if self.neck is None else self.neck(feats, views)


def _stack_view(maps: Sequence[Tensor]) -> ViewFeatures:
    """From each image's ``(1, C, h, w)`` map."""
    grid_shapes = [(x.shape[2], x.shape[3]) for x in maps]
    return ViewFeatures(pad_maps([x[0].flatten(1).T for x in maps], grid_shapes), grid_shapes)
