"""Detection in new images."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from PIL import Image

from ..datasets import build_pipeline
from ..datasets.pipeline import get_bit_depth, set_bit_depth
from ..engine.acceleration_hook import accelerate_detector
from ..engine.checkpoints import load_weights, read_checkpoint, remove_weight_paths
from ..models import RegionTTAModel
from ..models.backbones import TimmBackbone
from ..utils.batches import map_batches
from ..utils.cache import compute_file_hash, compute_hash, compute_tensors_hash
from ..utils.devices import select_device
from ..utils.errors import InputError
from ..utils.files import PathLike
from ..utils.images import convert_array, find_bit_depth, find_images, merge_bit_depths, read_image
from ..utils.pillow_images import convert_pillow_to_array
from ..utils.plain_config import to_plain_data
from ..utils.registry import check_registered_types
from ..version import __version__
from .drawing import draw_boxes

Source = PathLike | np.ndarray | Image.Image


@dataclass
class Detections:
    """The objects in one image, best first.

    Attributes:
        source: The file or the array that was given. A Pillow image becomes an upright array.
        classes: The names that ``labels`` index.
        shape: The upright image's ``(height, width)``.
        boxes: ``(N, 4)`` as ``x1, y1, x2, y2`` in its pixels.
        labels: ``(N,)``.
        scores: ``(N,)`` in [0, 1].
        error: Why the image could not be read, in which case there are no boxes.
        bit_depth: The detector's ``bit_depth``, with which :meth:`draw` reads the image.
    """

    source: PathLike | np.ndarray = field(repr=False)
    classes: Sequence[str] = field(repr=False)
    shape: tuple[int, int] = (0, 0)
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    error: str | None = None
    bit_depth: int | None = field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        """The class of each box."""
        return [self.classes[label] for label in self.labels]

    def draw(self) -> Image.Image:
        """The image with its boxes."""
        if isinstance(self.source, np.ndarray):
            image = convert_array(self.source, bit_depth=self.bit_depth)
        else:
            image = read_image(self.source, bit_depth=self.bit_depth)
        return draw_boxes(image, self.boxes, self.labels, self.scores, self.classes)


class Detector:
    """A trained model, ready for new images.

    Args:
        checkpoint: ``model.pth`` or an ``epoch_*.pth``.
        score_thr: Boxes that score less are dropped. The default is the model's own.
        device: The default is a GPU if there is one.
        tta: Average over several scales and flips: slower, and a little more accurate.
        backbone_weights: A local copy of the backbone's pretrained weights, in place of the
            Hugging Face hub's. It must hold the weights that the model was trained with.

    Example:
        >>> detector = Detector('work_dirs/pets/model.pth')
        >>> detections = detector('cat.jpg')
        >>> detections.names, detections.boxes, detections.scores
    """

    def __init__(
        self,
        checkpoint: PathLike,
        score_thr: float | None = None,
        device: str | None = None,
        tta: bool = False,
        backbone_weights: PathLike | None = None,
    ) -> None:
        if score_thr is not None and not 0 <= score_thr <= 1:
            raise InputError(f'The score threshold must be from 0 to 1, not {score_thr}.')
        self.device = select_device(device)
        state = read_checkpoint(checkpoint)
        recipe = ConfigDict(state['recipe'])
        check_registered_types(recipe, checkpoint)
        if tta and not recipe.tta_pipeline:
            raise InputError(f'{checkpoint} was trained from a config with no tta_pipeline.')
        _set_backbone_weights(recipe.model, backbone_weights, checkpoint)
        with DefaultScope.overwrite_default_scope('mmdet'):
            self.model = MODELS.build(recipe.model)
        load_weights(self.model, state, checkpoint)
        self.model.to(self.device).eval()
        self._runtime = accelerate_detector(self.model)
        self._model_cfg, self._tta = state['recipe']['model'], tta
        self._test_step = (RegionTTAModel(self.model) if tta else self.model).test_step
        self._pipeline_cfg = recipe.tta_pipeline if tta else recipe.pipeline
        self.pipeline = Compose(build_pipeline(self._pipeline_cfg))
        self.classes = tuple(state['meta']['dataset_meta']['classes'])
        self.score_thr = self.model.score_thr if score_thr is None else score_thr

    @property
    def bit_depth(self) -> int | None:
        """The bit depth of 16-bit images that declare no range: at first that of training.

        If it is None, or an image exceeds it, that image is read at its own bit depth.
        """
        return get_bit_depth(self._pipeline_cfg)

    def fit_bit_depth(self, paths: Sequence[PathLike]) -> None:
        """Increase ``bit_depth`` until it fits all of these files, so that they get one gain."""
        set_bit_depth(self._pipeline_cfg, merge_bit_depths(self.bit_depth, find_bit_depth(paths)))
        self.pipeline = Compose(build_pipeline(self._pipeline_cfg))

    def compute_settings_hash(self) -> str:
        """Return a hash of all that the detections depend on besides the images."""
        # The user's own components can change without a change in the checkpoint.
        components = (*self.model.modules(), *self.pipeline.transforms)
        modules = {sys.modules.get(type(component).__module__) for component in components}
        source_paths = filter(os.path.isfile, (getattr(x, '__file__', '') for x in modules))
        return compute_hash(
            __version__,
            sorted(map(compute_file_hash, source_paths)),
            compute_tensors_hash(self.model.state_dict()),
            to_plain_data([self._model_cfg, self._pipeline_cfg]),
            (self.classes, self.score_thr, self._tta, self._runtime),
        )

    def __call__(self, source: Source) -> Detections:
        """Detect in one file, Pillow image, or uint8 BGR array as OpenCV reads it.

        Raises:
            InputError: The image cannot be read.
        """
        (detections,) = self._detect_batch([self._load(self._create_result(source))])
        if detections.error:
            raise InputError(detections.error)
        return detections

    def stream(self, sources: Source | Iterable[Source]) -> Iterator[Detections]:
        """Detect in files, directories, Pillow images and arrays, in order, a few at a time.

        An image that cannot be read gives a result with ``error`` set, and the rest go on.
        """
        results = map(self._create_result, expand_directories(sources))
        return map_batches(self._load, self._detect_batch, results, self.device)

    def _create_result(self, source: Source) -> Detections:
        """Return an empty result.

        It runs in the caller's thread, since an iterator may close or seek a Pillow image as soon
        as it advances.
        """
        if isinstance(source, Image.Image):
            try:
                source = convert_pillow_to_array(source)
            except InputError as error:
                return Detections(np.zeros((0, 0, 3), np.uint8), self.classes, error=str(error))
        return Detections(source, self.classes, bit_depth=self.bit_depth)

    def _load(self, result: Detections) -> tuple[Detections, Any]:
        """Return ``result`` and the pipeline's output, which is None if ``result.error`` is set."""
        if result.error:
            return result, None
        source = result.source
        info = (
            dict(img=source) if isinstance(source, np.ndarray) else dict(img_path=os.fspath(source))
        )
        try:
            return result, self.pipeline(info)
        except InputError as error:
            result.error = str(error)
            return result, None

    def _detect_batch(self, items: list[tuple[Detections, Any]]) -> list[Detections]:
        if readable := [item for item in items if not item[0].error]:
            results, data = zip(*readable)
            for result, sample in zip(results, self._test_step(pseudo_collate(data))):
                kept = sample.pred_instances[sample.pred_instances.scores >= self.score_thr].numpy()
                result.shape = sample.ori_shape
                result.boxes, result.labels, result.scores = kept.bboxes, kept.labels, kept.scores
        return [result for result, _ in items]


def expand_directories(sources: Source | Iterable[Source]) -> Iterator[Any]:
    """The sources, with each directory replaced by the images under it."""
    if isinstance(sources, str | os.PathLike | np.ndarray | Image.Image):
        sources = [sources]
    for source in sources:
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            yield from find_images(Path(source))
        else:
            yield source


def _set_backbone_weights(
    model_cfg: ConfigDict, backbone_weights: PathLike | None, checkpoint: PathLike
) -> None:
    """Edit ``model_cfg`` to read no local weights file other than ``backbone_weights``."""
    remove_weight_paths(model_cfg)
    if backbone_weights is not None:
        backbone_class = MODELS.get(model_cfg.backbone.type)
        if not (isinstance(backbone_class, type) and issubclass(backbone_class, TimmBackbone)):
            raise InputError(
                f'{checkpoint} holds all weights of its {model_cfg.backbone.type}, '
                f'so the backbone weights {backbone_weights} cannot be used.'
            )
        model_cfg.backbone.pretrained = os.fspath(backbone_weights)
