"""Pretrained backbones from timm. Any mmdet backbone works in their place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule, initialize, weight_init
from timm.models import VisionTransformer
from torch import Tensor, nn

from ..ops import map_tiles
from ..utils.errors import InputError
from ..utils.safe_loading import restrict_torch_load
from .pretrained import create_timm_model, describe_hub_file, get_pinned_identity

# The state dict entry that stands for the omitted weights. It is uint8, which EMA does not average.
IDENTITY_KEY = 'pretrained_identity'


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Intermediate feature maps of a timm model, such as a ResNet or a vision transformer.

    Frozen weights from the hub are omitted from the state dict. It holds their identity instead,
    which loading verifies. Batch norm keeps its running statistics, since batches are small.

    Args:
        model_name: A timm name, such as ``'resnet50.a1_in1k'``.
        out_indices: The stages or blocks to return, counted from 0.
        pretrained: True for the hub's weights, the path of a local file, or False.
        frozen: True for all weights, or the prefixes of their names.
        max_tile_patches: A transformer sees a larger input as overlapping tiles of this size.
        init_cfg: As in MMEngine, except that random initialisers, a parent module's too, skip
            pretrained weights. ``Pretrained`` takes this module's names: ``net.`` and timm's.
        **options: For ``timm.create_model``, such as ``output_stride``.
    """

    is_init: bool

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int],
        pretrained: bool | str = True,
        frozen: bool | Sequence[str] = False,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        max_tile_patches: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.model_name, self.pretrained = model_name, pretrained
        self.out_indices, self.max_tile_patches = list(out_indices), max_tile_patches
        self.description = f'{model_name}, {self.out_indices}, {options}'
        # The identity is None unless the frozen parameters hold the pretrained values.
        net, self._identity = create_timm_model(model_name, pretrained, **options)
        self.net = self._prune_model(net)
        prefixes = (('',) if frozen else ()) if isinstance(frozen, bool) else tuple(frozen)
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad_(not name.startswith(prefixes))
        self._frozen_names = [name for name, x in self.named_parameters() if not x.requires_grad]
        if pretrained is True and self._frozen_names:
            self._register_state_dict_hook(self._omit_hub_weights)

    def _prune_model(self, net: Any) -> Any:
        net.prune_intermediate_layers(self.out_indices)
        return net

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        """Normalised ``(N, 3, H, W)`` images to ``(N, C_i, H_i, W_i)`` feature maps."""
        # Configs that swap the transformer for a convolutional network keep this setting.
        if self.max_tile_patches and isinstance(self.net, VisionTransformer):
            stride = self.net.patch_embed.patch_size[0]
            return map_tiles(self._extract_maps, images, stride, self.max_tile_patches)
        return self._extract_maps(images)

    def _extract_maps(self, images: Tensor) -> Sequence[Tensor]:
        return self.net.forward_intermediates(
            images, indices=self.out_indices, norm=True, stop_early=True, intermediates_only=True
        )

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def extra_repr(self) -> str:
        return self.description

    def init_weights(self) -> None:
        """Apply ``init_cfg``. ``BaseModule`` would also call timm's own ``init_weights``."""
        if self.init_cfg and not self.is_init:
            init_cfgs = [self.init_cfg] if isinstance(self.init_cfg, dict) else self.init_cfg
            with restrict_torch_load():
                initialize(self, sorted(init_cfgs, key=lambda x: x['type'] == 'Pretrained'))
        self.is_init = True

    def apply(self, fn: Callable[[nn.Module], None]) -> 'TimmBackbone':
        # MMEngine's random initialisers reach every descendant of their module through here.
        if self.pretrained and getattr(fn, '__module__', None) == weight_init.__name__:
            return self
        return super().apply(fn)

    @staticmethod
    def _omit_hub_weights(module: Any, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        # The entry is there in any case, since EMA fixes its keys before a checkpoint is loaded.
        identity = bytes.fromhex(module._identity) if module._identity else bytes(16)
        state_dict[prefix + IDENTITY_KEY] = torch.tensor(list(identity), dtype=torch.uint8)
        if module._identity:
            for name in module._frozen_names:
                state_dict.pop(prefix + name, None)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Complete ``state_dict`` with the pretrained weights that it omits."""
        entry = state_dict.pop(prefix + IDENTITY_KEY, None)
        parameters = dict(self.named_parameters())
        frozen = {prefix + x: parameters[x] for x in self._frozen_names if x in parameters}
        omitted = {key: value for key, value in frozen.items() if key not in state_dict}
        if entry is not None and entry.any():
            if any(prefix + name not in state_dict for name in parameters):
                self._check_identity(bytes(entry.byte().tolist()).hex())
        elif omitted and self._identity:
            # Format 1 has no entry.
            self._check_identity(get_pinned_identity(self.model_name) or self._identity)
        if self._identity:
            state_dict.update(omitted)
            if not all(_is_equal(state_dict[key], value) for key, value in frozen.items()):
                self._identity = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_identity(self, expected_identity: str) -> None:
        if self._identity == expected_identity:
            return
        if self._identity is None:
            cause = 'the backbone does not hold pretrained weights'
        else:
            source = "the hub's file" if self.pretrained is True else self.pretrained
            cause = f'{source} holds other weights ({self._identity})'
        raise InputError(
            f'The checkpoint was trained with the frozen weights {expected_identity} of '
            f'{self.model_name}, but {cause}. Give a copy of {describe_hub_file(self.model_name)} '
            'as model.backbone.pretrained, or to detect.py as --backbone-weights.'
        )


def _is_equal(loaded: Tensor, parameter: Tensor) -> bool:
    return loaded is parameter or torch.equal(loaded.to(parameter), parameter)


@MODELS.register_module()
class VGGBackbone(TimmBackbone):
    """timm's VGG16 up to conv5_3. Its fc6 and fc7 initialise the region encoders.

    Args:
        out_indices: The stages whose last convolution to return; 4 is conv5_3.
        dilate: Remove pool4 and dilate conv5 by 2, for stride 8 in place of 16.
        frozen_stages: How many stages to freeze; 5 is all of them.
        **options: As for :class:`TimmBackbone`.
    """

    def __init__(
        self,
        model_name: str = 'vgg16.tv_in1k',
        out_indices: Sequence[int] = (2, 3, 4),
        dilate: bool = False,
        frozen_stages: int = 2,
        **options: Any,
    ) -> None:
        frozen = [f'{stage}.' for stage in range(frozen_stages)]
        super().__init__(model_name, out_indices, frozen=frozen, **options)
        if dilate:
            self.net[4][0] = nn.Identity()
            for layer in self.net[4]:
                if isinstance(layer, nn.Conv2d):
                    layer.dilation = layer.padding = (2, 2)

    def _prune_model(self, net: Any) -> nn.ModuleList:
        fc6, fc7 = net.pre_logits.fc1, net.pre_logits.fc2
        # (outputs, bins, channels), the layout of pooled regions.
        self._fcs = [(fc.weight.data.flatten(2).transpose(1, 2), fc.bias.data) for fc in (fc6, fc7)]
        stages = nn.ModuleList([nn.Sequential()])
        for layer in net.features[:-1]:
            if isinstance(layer, nn.MaxPool2d):
                # Rounding up keeps a row of cells under the thinnest panorama.
                layer.ceil_mode = True
                stages.append(nn.Sequential())
            stages[-1].append(layer)  # type: ignore[operator]
        return stages

    def take_fcs(self) -> list[tuple[Tensor, Tensor]]:
        """fc6 and fc7 as ``(outputs, bins, channels)`` weights and biases, returned only once."""
        fcs, self._fcs = self._fcs, []
        return fcs

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        feats = []
        for index, stage in enumerate(self.net):
            images = stage(images)
            if index in self.out_indices:
                feats.append(images)
        return feats
