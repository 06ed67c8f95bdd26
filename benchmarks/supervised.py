"""``tools/train.py`` with a loop for the upper bound: view heads that learn ground-truth boxes."""

from typing import Any

import torch
from mmdet.registry import LOOPS

from mmllocnet.apis import cli, commands
from mmllocnet.datasets.wrappers import unwrap_datasets
from mmllocnet.engine import MultiViewCoTrainLoop
from mmllocnet.evaluation import GroundTruth
from mmllocnet.ops import Instances


@LOOPS.register_module()
class GroundTruthBenchmarkLoop(MultiViewCoTrainLoop):
    """The same schedule, with the ground truth as the pseudo labels of every round."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        datasets = unwrap_datasets(self.scorer.dataset)
        annotations = (x.get_ground_truth(index) for x in datasets for index in range(len(x)))
        instances = {}
        for info, items in zip(self.scorer.infos, annotations):
            boxes, labels, _ = map(torch.from_numpy, GroundTruth.of(items))
            instances[info['img_path']] = Instances(boxes, labels, torch.ones(len(boxes)))

        def get_instances(scored: Any, *_: Any) -> Instances:
            return instances[scored.img_path]

        def get_view_instances(scored: Any, *_: Any) -> list[Instances]:
            return [get_instances(scored)] * self.model.num_views

        get_view_instances.score_ratio = self.pseudo_labeler.consensus.score_ratio
        self.pseudo_labeler.miner = get_instances
        self.pseudo_labeler.consensus = get_view_instances


if __name__ == '__main__':
    cli.run(lambda: cli.run_script(commands.train))
