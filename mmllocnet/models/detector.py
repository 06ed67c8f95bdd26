"""The detector: it wires the parts together."""

import inspect
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import ModuleList
from torch import Tensor, nn

from ..ops import DetectionPostprocessor, ScoredRegions, flip_maps, project_boxes, sample_tokens
from ..utils.errors import InputError
from ..utils.migration import migrate_state_dict
from ..utils.safe_loading import restrict_torch_load
from .feature_extractor import FeatureExtractor
from .head_inputs import make_head_samples
from .region_scorer import AugmentedBatch, Branch, RegionScorer
from .roi_heads import MILRoIHead, RegionEncoder
from .view_extractor import ViewExtractor

Config = dict[str, Any]
SampleList = list[DetDataSample]


@MODELS.register_module()
class MLLocNet(BaseDetector):
    """ML-LocNet. Without a neck and a view head, it is its MIL head's plain method.

    Channels, strides and the class count are passed to the parts, so their configs omit them.
    All boxes in data samples are in the original image's pixels.

    Args:
        backbone: Any backbone that returns a sequence of maps.
        encoder: Phase one's region encoder, which fuses all views.
        head: Phase one's MIL head.
        num_classes: C.
        neck: Makes the views. A list may put ordinary necks, such as an FPN, before that one.
        region_dropout: Subsamples the proposals in phase one.
        proposal_generator: Makes proposals from the backbone's maps, for samples with none.
        view_head: Phase two's detector, of which each view gets its own. It has mmdet's
            ``loss(feats, batch_data_samples)`` and ``predict(feats, batch_data_samples)``.
        flip_prob: In phase two, the probability of flipping a view's map and its boxes, which
            costs no pass of the backbone.
        crop_cells: In phase two, a larger map is cropped to this many cells around a pseudo label,
            so that a step's cost does not grow with the resolution.
        test_cfg: The arguments of :class:`DetectionPostprocessor`, phase two's ``rescore_topk``
            and ``area_exponent`` (see :meth:`RegionScorer.score_proposals`), and ``score_thr``,
            the default threshold for showing a detection.
        precision: The floating-point type: ``'auto'``, ``'bf16'`` or ``'fp32'``.
        int8: Allow int8 products in a frozen transformer. The model only records this and
            ``precision``; acceleration applies them from outside.
    """

    phase: Tensor

    def __init__(
        self,
        backbone: Config,
        encoder: Config,
        head: Config,
        num_classes: int,
        neck: Config | Sequence[Config] | None = None,
        region_dropout: Config | None = None,
        proposal_generator: Config | None = None,
        view_head: Config | None = None,
        flip_prob: float = 0.0,
        test_cfg: Config | None = None,
        precision: str = 'auto',
        int8: bool = False,
        data_preprocessor: Config | None = None,
        init_cfg: Config | None = None,
        crop_cells: int | None = None,
    ) -> None:
        super().__init__(data_preprocessor or dict(type='MLLocNetDataPreprocessor'), init_cfg)
        self.num_classes, self.flip_prob, self.crop_cells = num_classes, flip_prob, crop_cells
        self.precision, self.int8 = precision, int8
        self.backbone = MODELS.build(backbone)
        storage_dtype = torch.float32 if precision == 'fp32' else torch.bfloat16
        self.feature_extractor = FeatureExtractor(self.backbone, proposal_generator, storage_dtype)
        necks = [neck] if isinstance(neck, dict) else neck or []
        self.view_extractor = views = ViewExtractor(self.backbone, necks)
        self.shared_neck, self.neck = views.shared_neck, views.neck

        self.mil_branch = MILRoIHead(
            region_dropout,
            in_channels=views.channels,
            featmap_strides=views.strides,
            num_classes=num_classes,
            encoder=encoder,
            head=head,
        )
        self.view_branches = ModuleList(
            _build_view_head(view_head, channels, stride, num_classes)
            for channels, stride in zip(views.channels, views.strides)
            if view_head
        )
        self._load_pretrained_fcs()

        options = dict(test_cfg or {})
        self.rescore_topk = options.pop('rescore_topk', 0)
        self.area_exponent = options.pop('area_exponent', 0.0)
        self.score_thr = options.pop('score_thr', 0.3)
        self.postprocessor = DetectionPostprocessor(**options)
        # Which phase trained last, and so which branches predict.
        self.register_buffer('phase', torch.tensor(1))

    @property
    def num_views(self) -> int:
        """How many views co-train: 0 without a view head."""
        return len(self.view_branches)

    def set_phase(self, phase: int) -> None:
        """Predict with the MIL branch (1) or with the view branches (2)."""
        self.phase.fill_(phase)

    @torch.no_grad()
    def fit_statistics(self, feats: Iterable[Sequence[Tensor]]) -> None:
        """Fit a standardising neck to some images' ``(C_i, h, w)`` backbone maps."""
        if self.neck is None or not getattr(self.neck, 'needs_statistics', False):
            return
        samples = []
        for maps in feats:
            maps = self.shared_neck([x[None].float() for x in maps])
            samples.append([sample_tokens(x[0], 100) for x in maps])
        self.neck.fit_statistics([torch.cat(level) for level in zip(*samples)])

    def get_compute_modules(self) -> list[nn.Module]:
        """The modules that may run in half precision. Scores, losses and boxes may not."""
        encoders = [module for module in self.modules() if isinstance(module, RegionEncoder)]
        necks = [self.shared_neck] if self.neck is None else [self.shared_neck, self.neck]
        return [self.backbone, *necks, *encoders]

    def _load_pretrained_fcs(self) -> None:
        fcs = self.backbone.take_fcs() if hasattr(self.backbone, 'take_fcs') else []
        bounds = [0, *accumulate(self.view_extractor.channels)]
        channel_slices = [slice(None), *map(slice, bounds, bounds[1:])]
        for branch, channels in zip([self.mil_branch, *self.view_branches], channel_slices):
            if getattr(getattr(branch, 'encoder', None), 'pretrained', False):
                branch.encoder.load_fcs(fcs, channels)

    def init_weights(self) -> None:
        # A part's init_cfg may name a checkpoint.
        with restrict_torch_load():
            super().init_weights()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # Here, so that mmdet's own loaders open files of earlier formats too.
        migrate_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def train(self, mode: bool = True) -> 'MLLocNet':
        super().train(mode)
        if self.feature_extractor.is_frozen:
            self.backbone.eval()
        return self

    def _extract_views(self, batch_inputs: Tensor, samples: SampleList) -> AugmentedBatch:
        features = self.feature_extractor(batch_inputs, samples)
        views = self.view_extractor(features, range(len(self.view_extractor.strides)))
        return AugmentedBatch(features, [view.maps for view in views])

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """Normalised ``(N, 3, H, W)`` inputs to a ``(N, C_v, H_v, W_v)`` map per view."""
        return tuple(
            self._extract_views(batch_inputs, [DetDataSample() for _ in batch_inputs]).views
        )

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        """Phase one's losses, or phase two's if samples have a ``view`` and ``gt_instances``."""
        if 'view' not in batch_data_samples[0]:
            features, views = self._extract_views(batch_inputs, batch_data_samples)
            samples = make_head_samples(features, batch_data_samples)
            return self.mil_branch.loss(views, [x.proposals for x in samples], samples)
        losses: dict[str, Any] = {}
        start = 0
        for view, group in groupby(batch_data_samples, lambda sample: sample.view):
            samples = list(group)
            inputs, start = batch_inputs[start : start + len(samples)], start + len(samples)
            for name, value in self._compute_view_loss(view, inputs, samples).items():
                value = sum(value) if isinstance(value, list) else value
                losses[name] = losses.get(name, 0) + value / self.num_views
        return losses

    def _compute_view_loss(self, view: int, inputs: Tensor, samples: SampleList) -> dict[str, Any]:
        features = self.feature_extractor(inputs, samples)
        if self.crop_cells:
            features.images = [
                image.crop(self.crop_cells, sample.gt_instances.bboxes.cpu())
                for image, sample in zip(features.images, samples)
            ]
        (output,) = self.view_extractor(features, [view])
        flags = np.random.random(len(samples)) < self.flip_prob
        maps = flip_maps(output.maps, output.grid_shapes, flags) if self.flip_prob else output.maps
        return self.view_branches[view].loss(
            (maps.float(),), make_head_samples(features, samples, flags)
        )

    def score_regions(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescore: bool = False
    ) -> list[ScoredRegions]:
        """Each image's scored regions. Co-training does not ``rescore``, which mixes the views."""
        return self.score_augmented([(batch_inputs, batch_data_samples)], rescore)

    @torch.no_grad()
    def score_augmented(
        self, batches: Sequence[tuple[Tensor, SampleList]], rescore: bool
    ) -> list[ScoredRegions]:
        """:meth:`score_regions`, averaged over augmented copies of one batch."""
        copies = [self._extract_views(*batch) for batch in batches]
        scorer = RegionScorer(copies, [sample.ori_shape for sample in batches[0][1]])
        if self.phase == 1:
            return scorer.score_proposals([Branch(self.mil_branch, slice(None))])
        branches = [Branch(head, slice(i, i + 1)) for i, head in enumerate(self.view_branches)]
        if hasattr(branches[0].head, 'score_points'):
            return scorer.score_points(branches)
        if not hasattr(branches[0].head, 'score_regions'):
            return scorer.score_detections(branches, self.num_classes)
        return scorer.score_proposals(branches, self.rescore_topk * rescore, self.area_exponent)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """Add detections in original pixels or, without ``rescale``, in input pixels."""
        return self.predict_augmented([(batch_inputs, batch_data_samples)], rescale)

    def predict_augmented(
        self, batches: Sequence[tuple[Tensor, SampleList]], rescale: bool = True
    ) -> SampleList:
        """The first copy's samples, with ``pred_instances`` and ``top_instances`` on the CPU.

        ``top_instances`` has each class's top box, for CorLoc.
        """
        samples = batches[0][1]
        for sample, scored in zip(samples, self.score_augmented(batches, rescore=True)):
            boxes, scores = scored.average_views()
            boxes = boxes if rescale else project_boxes(boxes, sample.homography_matrix)
            sample.pred_instances = self.postprocessor.detect(boxes, scores).to_instance_data()
            top_instances = self.postprocessor.select_top_boxes(boxes, scores)
            sample.top_instances = top_instances.to_instance_data()
        return samples

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: SampleList | None = None
    ) -> tuple[Tensor, ...]:
        """Each image's ``(V, R, C)`` scores or, without samples, the views."""
        if batch_data_samples is None:
            return self.extract_feat(batch_inputs)
        return tuple(x.scores for x in self.score_regions(batch_inputs, batch_data_samples))


def _build_view_head(config: Config, channels: int, stride: int, num_classes: int) -> nn.Module:
    """Build a view head, giving it the stride under whichever name its class takes."""
    head_class = MODELS.get(config['type'])
    if not all(hasattr(head_class, name) for name in ('loss', 'predict')):
        raise InputError(f'model.view_head: {config["type"]} is no registered head.')
    names = {
        name for base in head_class.mro() for name in inspect.signature(base.__init__).parameters
    }
    defaults: Config = {name: [stride] for name in ('strides', 'featmap_strides') if name in names}
    return MODELS.build(dict({**defaults, **config}, in_channels=channels, num_classes=num_classes))
