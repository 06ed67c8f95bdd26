"""Train each head on the reduced VGG16, alone and with ML-LocNet, and print a table."""

import argparse
from pathlib import Path

from mmengine.config import Config

from .runs import REPO, train_once

HEADS = ['wsddn', 'oicr', 'pcl', 'mist']
ALONE = [f'model.{x}=None' for x in ('neck', 'region_dropout', 'view_head')]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    rows = [x + y for x in HEADS for y in ('', '-ml-locnet')]
    parser.add_argument('rows', nargs='*', default=rows, help='default: all, in order')
    parser.add_argument('--data-root', type=Path, default=Path('data/VOCdevkit'))
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/heads'))
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    print('| Model | CorLoc after phase one | CorLoc | mAP |\n|---|---|---|---|')
    for row in args.rows:
        head, _, with_ml_locnet = row.partition('-')
        cfg = Config.fromfile(REPO / 'benchmarks/heads_config.py')
        if head != 'wsddn':
            cfg.model.head = Config.fromfile(REPO / f'configs/_base_/heads/{head}.py').head
        config = args.work_dir / f'{row}.py'
        cfg.dump(config)
        options = [] if with_ml_locnet else [*ALONE, 'train_cfg.round_epochs=[]']
        metrics = train_once(config, args.data_root, args.work_dir / row, options)
        corloc = [stage['CorLoc'] for stage in metrics['stages'].values()]
        cells = (f'{x:.1f}' for x in (corloc[0], corloc[-1], metrics['test']['voc/mAP']))
        print(f'| {row} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
