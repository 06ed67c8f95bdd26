"""Class names as prompts for an image-text model."""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from mmengine.logging import print_log
from torch import Tensor

from ..acceleration import accelerate_model
from ..ops import compute_grid_shape
from ..utils.cache import DiskCache, Tensors, compute_file_hash, compute_hash
from ..utils.errors import InputError
from ..utils.images import read_image, resize_pixels
from .clip import CLIPPatchEncoder, CLIPTextEncoder
from .pretrained import fetch_hub_file

REPOSITORY = 'timm/vit_base_patch16_clip_224.openai'
REVISION = '977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d'
FILE_NAMES = 'open_clip_model.safetensors', 'tokenizer.json'
TEMPLATES = (
    'a photo of a {}.',
    'a photo of the small {}.',
    'there is a {} in the scene.',
    'a close-up photo of the {}.',
)
# What a class's name competes with.
BACKGROUNDS = (
    *('background', 'building', 'ceiling', 'cloth', 'cloud', 'coral', 'curtain', 'fence', 'field'),
    *('floor', 'forest', 'glass', 'grass', 'ground', 'house', 'lake', 'land', 'leaves'),
    *('metal surface', 'mountain', 'ocean', 'paper', 'parking lot', 'pavement', 'plate'),
    *('railroad', 'railway', 'river', 'road', 'rock', 'roof', 'runway', 'sand', 'sea', 'shadow'),
    *('shelf', 'sky', 'snow', 'soil', 'street', 'table top', 'tree', 'wall', 'water', 'window'),
)
_LOGIT_SCALE = 100.0
_SYNONYM_SIMILARITY = 0.95
_NAMES_PER_BATCH = 16


@TASK_UTILS.register_module()
@dataclass
class CLIPPromptScorer:
    """Scores an image's patches against the class names and against words for surroundings.

    CLIP has seen no boxes. Its outputs are cached, and it is loaded only on a miss.

    Args:
        pretrained: True for the hub's weights, or a directory that has ``FILE_NAMES``.
        num_patches: The size at which CLIP sees an image.
    """

    pretrained: bool | str = True
    num_patches: int = 576

    def __post_init__(self) -> None:
        self._encoder: Any = None
        self._lock = threading.Lock()
        self._paths = self._find_files()
        if self._paths:
            is_local = isinstance(self.pretrained, str)
            self._identity = list(map(compute_file_hash, self._paths)) if is_local else REVISION

    @property
    def is_available(self) -> bool:
        """Whether there are weights. Without them, mining uses its other cues."""
        return bool(self._paths)

    def _find_files(self) -> list[str]:
        if isinstance(self.pretrained, str):
            paths = [os.path.join(self.pretrained, name) for name in FILE_NAMES]
            if missing := [path for path in paths if not os.path.isfile(path)]:
                raise InputError(f'{missing[0]}: no such file. Copy it from {REPOSITORY}.')
            return paths
        try:
            return [fetch_hub_file(REPOSITORY, x, REVISION) for x in FILE_NAMES if self.pretrained]
        except Exception as error:  # The hub and its HTTP client each have their own.
            print_log(
                f'Class names are not used as prompts, which lowers the accuracy: cannot download '
                f'{REPOSITORY} ({str(error)[:200]}). train_cfg.miner.prompts.pretrained takes a '
                'directory with a copy of it.',
                'current',
                logging.WARNING,
            )
            return []

    def prepare(self, classes: Sequence[str], device: torch.device) -> None:
        """Embed the prompts. :meth:`score_patches` will run on ``device``."""
        self._device = device
        self._cache = DiskCache('prompts', self._identity, self.num_patches, TEMPLATES, device.type)
        names = [*(name.replace('_', ' ') for name in classes), *BACKGROUNDS]
        entry = self._cache.fetch(compute_hash(names), lambda: self._embed_names(names))
        objects, backgrounds = entry['embeddings'].split([len(classes), len(BACKGROUNDS)])
        # A class named 'tree' must not compete with the background word 'tree'.
        is_distinct = (backgrounds @ objects.T).amax(1) < _SYNONYM_SIMILARITY
        self._prompts = torch.cat([objects, backgrounds[is_distinct]])

    def score_patches(self, path: str) -> Tensor:
        """``(C + B, h, w)`` logits of the classes and backgrounds, spanning the upright image."""
        entry = self._cache.fetch(compute_file_hash(path), lambda: self._embed_patches(path))
        return _LOGIT_SCALE * (entry['embeddings'].float() @ self._prompts.T).permute(2, 0, 1)

    def release(self) -> None:
        """Free the image encoder's memory."""
        self._encoder = None

    def _embed_names(self, names: Sequence[str]) -> Tensors:
        encoder = CLIPTextEncoder(*self._paths)
        embeddings = [
            encoder([x.format(name) for name in names[i : i + _NAMES_PER_BATCH] for x in TEMPLATES])
            for i in range(0, len(names), _NAMES_PER_BATCH)
        ]
        means = torch.cat(embeddings).unflatten(0, (len(names), -1)).mean(1)
        return dict(embeddings=F.normalize(means, dim=1))

    def _embed_patches(self, path: str) -> Tensors:
        with self._lock:
            if self._encoder is None:
                self._encoder = CLIPPatchEncoder(self._paths[0]).to(self._device)
                accelerate_model(self._encoder, int8=True)
        side = CLIPPatchEncoder.PATCH_SIZE
        pixels = read_image(path, self.num_patches * side**2).pixels
        rows, columns = compute_grid_shape(pixels.shape[:2], self.num_patches)
        images = torch.from_numpy(resize_pixels(pixels, columns * side, rows * side)).flip(2)[None]
        return dict(embeddings=self._encoder(images.to(self._device).float())[0].half().cpu())
