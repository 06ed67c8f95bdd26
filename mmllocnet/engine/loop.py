"""The schedule of both phases, as one MMEngine loop."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from mmdet.registry import LOOPS, TASK_UTILS
from mmengine.dataset import ConcatDataset
from mmengine.runner import EpochBasedTrainLoop, Runner, set_random_seed

from ..datasets.wrappers import copy_with_pipeline, unwrap_datasets
from ..utils.errors import InputError
from .checkpoints import StateHook, compute_data_fingerprint
from .contract import check_model, unwrap_model
from .ema import restart_ema, use_ema_weights
from .pseudo_labeler import Localizations, PseudoLabeler, get_stage_name
from .scorer import DatasetScorer

Config = dict[str, Any]
_STATISTICS_IMAGES = 200


@LOOPS.register_module()
class MultiViewCoTrainLoop(EpochBasedTrainLoop):
    """Phase one (stage 0), then the rounds of phase two (stages 1, 2, ...) of a `CoTrainModel`.

    Whenever it has localised the training images, it calls each hook's
    ``after_localize(runner, localizations, final)`` with a :class:`Localizations`.

    Args:
        phase_one_epochs: The length of phase one.
        round_epochs: The length of each round. With none, there is no phase two.
        miner: Config of what finds the initial instances.
        consensus: Config of what finds each later round's.
        weighted_loss: As for :class:`PseudoLabeler`.
        images_per_class: Likewise.
        mining_pipeline: For localising the training images. The default is the training pipeline.
        view_batch_sampler: Config of phase two's batch sampler. The default is the dataloader's.
        **options: ``val_begin`` and ``val_interval``, as for ``EpochBasedTrainLoop``.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Config,
        phase_one_epochs: int,
        round_epochs: Sequence[int] = (),
        miner: Config | None = None,
        consensus: Config | None = None,
        weighted_loss: bool = True,
        images_per_class: int = 100,
        mining_pipeline: Sequence[Config] | None = None,
        view_batch_sampler: Config | None = None,
        **options: Any,
    ) -> None:
        lengths = [phase_one_epochs, *round_epochs]
        if min(lengths) < 1:
            raise InputError(f'Phase one and each round need at least one epoch, not {lengths}.')
        self.stage_ends = list(accumulate(lengths))
        super().__init__(runner, dataloader, self.stage_ends[-1], **options)
        self.model = unwrap_model(runner.model)
        self.classes = list(self.dataloader.dataset.metainfo['classes'])
        check_model(self.model)
        if round_epochs and not self.model.num_views:
            raise InputError('Phase two needs model.view_head. Or set train_cfg.round_epochs=[].')
        if len(self.classes) != self.model.num_classes:
            raise InputError(
                f'The data has {len(self.classes)} classes and model.num_classes is '
                f'{self.model.num_classes}.'
            )

        datasets = unwrap_datasets(self.dataloader.dataset)
        if mining_pipeline:
            datasets = [copy_with_pipeline(dataset, mining_pipeline) for dataset in datasets]
        dataset = datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)
        self.scorer = DatasetScorer(self.model, dataset)
        self.pseudo_labeler = PseudoLabeler(
            self.scorer,
            TASK_UTILS.build(miner or dict(type='HeatmapMiner')),
            TASK_UTILS.build(consensus or dict(type='Consensus')),
            weighted_loss,
            images_per_class,
        )
        self._fingerprint = compute_data_fingerprint(self.scorer.infos)
        # Each view draws its own mini-batches.
        view_loader = {**dataloader, 'dataset': self.dataloader.dataset}
        view_loader['batch_sampler'] = view_batch_sampler or dataloader.get('batch_sampler')
        self.view_loaders = [
            runner.build_dataloader(view_loader, runner.seed + 1 + view)
            for view in range(self.model.num_views if round_epochs else 0)
        ]
        # For each stage so far, its name and metrics such as 'loss' and 'agreement'.
        self.history: dict[str, dict[str, float]] = {}
        runner.register_hook(StateHook(), 'HIGHEST')

    @property
    def stage(self) -> int:
        """0 in phase one, and the round's number in phase two."""
        return min(bisect_right(self.stage_ends, self._epoch), len(self.stage_ends) - 1)

    @property
    def stage_iters(self) -> range:
        """The iterations of the current stage."""
        first, last = [0, *self.stage_ends][self.stage : self.stage + 2]
        return range(first * len(self.dataloader), last * len(self.dataloader))

    def run(self) -> torch.nn.Module:
        model = super().run()
        with use_ema_weights(self.runner):
            self._call_localization_hooks(self.pseudo_labeler.localize(), final=True)
        return model

    def run_epoch(self) -> None:
        if self._epoch == 0 and hasattr(self.model, 'fit_statistics'):
            self._fit_statistics()
        # Checkpoints are written as an epoch ends, so a round is labelled as it starts.
        if self.pseudo_labeler.round < self.stage:
            self._start_round()
        self._set_seed(self.runner.rank)
        self.model.set_phase(2 if self.stage else 1)

        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        # Accumulated gradients are applied within their epoch, since no checkpoint holds them.
        self.runner.optim_wrapper.initialize_count_status(self.model, 0, len(self.dataloader))
        total = 0.0
        for index, batch in enumerate(self._iter_view_batches() if self.stage else self.dataloader):
            self.run_iter(index, batch)
            total += self._get_finite_loss(batch)
        self.history[get_stage_name(self.stage)] = dict(loss=total / len(self.dataloader))
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1

    def _fit_statistics(self) -> None:
        sample = self.scorer.sample(math.ceil(_STATISTICS_IMAGES / len(self.classes)))
        self.model.fit_statistics(sample.map_features(lambda feats, _: feats))

    def _start_round(self) -> None:
        self._set_seed()
        for localizations in self.pseudo_labeler.advance():
            self._call_localization_hooks(localizations)
        if self.stage == 1:
            restart_ema(self.runner)
        # Or the log would go on showing, and averaging in, the last stage's losses.
        scalars = self.runner.message_hub.log_scalars
        for key in [key for key in scalars if key.startswith('train/loss')]:
            del scalars[key]

    def _set_seed(self, rank: int = -1) -> None:
        """Make what follows independent of what went before, so that resuming changes nothing."""
        set_random_seed((self.runner.seed + 7919 * self._epoch + 104729 * (rank + 1)) % 2**32)

    def _get_finite_loss(self, batch: Any) -> float:
        loss = float(self.runner.message_hub.get_scalar('train/loss').current())
        if not math.isfinite(loss):
            paths = sorted({sample.img_path for sample in batch['data_samples']})
            raise InputError(
                f'The loss is {loss} at iteration {self._iter} of {get_stage_name(self.stage)}. '
                'A lower learning rate may help. The images were:\n  ' + '\n  '.join(paths)
            )
        return loss

    def _iter_view_batches(self) -> Iterator[Config]:
        """One mini-batch for each view, concatenated, with the view's pseudo labels."""
        for loader in self.view_loaders:
            loader.batch_sampler.sampler.set_epoch(self._epoch)
        for batches in zip(*self.view_loaders):
            for view, batch in enumerate(batches):
                for sample in batch['data_samples']:
                    sample.view = view
                    sample.gt_instances = self.pseudo_labeler.get_labels(sample.img_path, view)
            yield {key: [x for batch in batches for x in batch[key]] for key in batches[0]}

    def _call_localization_hooks(self, localizations: Localizations, final: bool = False) -> None:
        metrics = self.history.setdefault(localizations.stage, {})
        if (agreement := localizations.agreement) is not None:
            metrics['agreement'] = agreement
            self.runner.logger.info(
                f'After {localizations.stage}, view agreement is {agreement:.3f} '
                "(the mean IoU of two views' top boxes)"
            )
            self.runner.visualizer.add_scalar('agreement', agreement, self._iter)
        self.runner.call_hook('after_localize', localizations=localizations, final=final)

    def state_dict(self) -> Config:
        """What resuming needs besides weights and optimiser, as plain data and tensors."""
        return dict(
            classes=self.classes,
            data=self._fingerprint,
            history=self.history,
            pseudo_labels=self.pseudo_labeler.state_dict(),
        )

    def load_state_dict(self, state: Config) -> None:
        """Continue from :meth:`state_dict`, if the data is still the same."""
        if state['classes'] != self.classes:
            raise InputError(
                f'Cannot resume: the classes have changed from {state["classes"]} to '
                f'{self.classes}. Start again in another --work-dir.'
            )
        if state['data'] != self._fingerprint:
            raise InputError(
                'Cannot resume: the images or their tags have changed since the checkpoint. '
                'Start again in another --work-dir.'
            )
        self.history = state['history']
        self.pseudo_labeler.load_state_dict(state['pseudo_labels'])
