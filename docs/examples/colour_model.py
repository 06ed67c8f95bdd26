"""A model from outside the package that `MultiViewCoTrainLoop` trains: colours to classes."""

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModel
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from mmllocnet.ops import DetectionPostprocessor, ScoredRegions, box_mean, iou, project_boxes


@MODELS.register_module()
class ColourModel(BaseModel):
    """Linear classifiers of a proposal's mean colour: one for phase one, and one for each view."""

    num_views = 2
    postprocessor = DetectionPostprocessor()

    def __init__(self, num_classes):
        super().__init__(data_preprocessor=dict(type='MLLocNetDataPreprocessor'))
        self.num_classes, self.phase = num_classes, 1
        self.tag_head = nn.Linear(3, num_classes)
        self.view_heads = nn.ModuleList(nn.Linear(3, num_classes + 1) for _ in range(2))

    def set_phase(self, phase):
        self.phase = phase

    def pool_colours(self, image, sample):
        boxes = project_boxes(sample.proposals.bboxes, sample.homography_matrix)
        return box_mean(image[None], nn.functional.pad(boxes, (1, 0)).to(image.device))

    def compute_loss(self, image, sample):
        colours = self.pool_colours(image, sample)
        if 'view' not in sample:
            logits = self.tag_head(colours).amax(0)
            return binary_cross_entropy_with_logits(logits, sample.tags.to(logits))
        targets = torch.full((len(colours),), self.num_classes)
        for box, label in zip(sample.gt_instances.bboxes, sample.gt_instances.labels):
            targets[iou(sample.proposals.bboxes, box[None])[:, 0] > 0.5] = label
        return cross_entropy(self.view_heads[sample.view](colours), targets.to(image.device))

    def forward(self, inputs, data_samples, mode='loss'):
        return dict(loss=torch.stack(list(map(self.compute_loss, inputs, data_samples))).mean())

    def score_regions(self, batch_inputs, batch_data_samples, rescore):
        outputs = []
        for image, sample in zip(batch_inputs, batch_data_samples):
            colours = self.pool_colours(image, sample)
            if self.phase == 1:
                scores = self.tag_head(colours).sigmoid()[None]
            else:
                scores = torch.stack([head(colours).softmax(1)[:, :-1] for head in self.view_heads])
            boxes = sample.proposals.bboxes[:, None].expand(len(scores), -1, 1, 4)
            outputs.append(ScoredRegions(boxes, scores.cpu(), sample.ori_shape))
        return outputs
