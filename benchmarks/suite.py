"""Train a recipe on several datasets, with one change at a time, and print a table.

Each cell is CorLoc on the training images and mAP on the held-out ones, as a mean over the seeds.
"""

import argparse
from pathlib import Path

import numpy as np

from .runs import REPO, train_once

VOC_OPTIONS = ['test_dataloader.dataset.indices=1000']
ROWS = {
    'tags': [],
    'ground-truth': ['train_cfg.type=GroundTruthBenchmarkLoop'],
    'self-training': ['train_cfg.consensus.teachers=self'],
    'one-round': ['train_cfg.round_epochs=[3]'],
    'one-view': ['model.neck.views=[[1,2]]'],
    'no-region-dropout': ['model.region_dropout=None'],
    'unweighted-loss': ['train_cfg.weighted_loss=False'],
    'paper-miner': ['train_cfg.miner=None'],
    'fixed-resolution': ['auto_resolution=None'],
    'no-prompts': ['train_cfg.miner.prompts=None'],
    'no-phase-one-cue': ['train_cfg.miner.cue_weights.phase_one=0'],
    'no-contrast': ['train_cfg.miner.cue_weights.contrast=0'],
    'no-rarity': ['train_cfg.miner.cue_weights.rarity=0'],
    'no-interiority': ['train_cfg.miner.cue_weights.interiority=0'],
    'no-diffusion': ['train_cfg.miner.temperature=0'],
    'no-colour': ['train_cfg.miner.colour_weight=0'],
    'no-neck-cuts': ['train_cfg.miner.neck_ratio=0'],
    'no-grouper': ['train_cfg.miner.grouper=None'],
    'plain-nms': ['model.test_cfg.vote_iou=None', 'model.test_cfg.containment_penalty=0'],
}


def measure_run(args: argparse.Namespace, data_root: Path, row: str, seed: int) -> list[float]:
    """CorLoc after the last stage, and mAP."""
    is_voc = (data_root / 'VOC2007').is_dir()
    name = f'ml-locnet_{args.recipe}_{"voc07-train" if is_voc else "custom"}.py'
    options = [f'randomness.seed={seed}', *ROWS[row], *VOC_OPTIONS * is_voc]
    work_dir = args.work_dir / args.recipe / row / f'{data_root.name}-{seed}'
    module = 'benchmarks.supervised' if row == 'ground-truth' else 'tools.train'
    metrics = train_once(REPO / 'configs/ml_locnet' / name, data_root, work_dir, options, module)
    *_, last_stage = metrics['stages'].values()
    return [last_stage['CorLoc'], metrics['test']['voc/mAP']]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'data_roots', nargs='+', type=Path, help='with ground truth and a val split'
    )
    parser.add_argument('--rows', nargs='+', choices=ROWS, default=['tags', 'ground-truth'])
    parser.add_argument('--seeds', nargs='+', type=int, default=[0])
    parser.add_argument('--recipe', choices=['dinov2-s', 'dinov2-b'], default='dinov2-s')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/suite'))
    args = parser.parse_args()
    columns = ['Run', *(path.name for path in args.data_roots), 'Mean']
    print(f'| {" | ".join(columns)} |\n{"|---" * len(columns)}|')
    for row in args.rows:
        runs = [[measure_run(args, x, row, seed) for seed in args.seeds] for x in args.data_roots]
        means = np.mean(runs, 1)
        cells = (f'{corloc:.1f} / {mean_ap:.1f}' for corloc, mean_ap in [*means, means.mean(0)])
        print(f'| {row} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
