"""Time the fast recipe's commands beside those of another checkout, and compare their accuracy."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from .harness import Figures, alternate, format_figures
from .runs import REPO

CONFIG = 'configs/ml_locnet/ml-locnet_dinov2-s_voc07-train.py'
DETECTION_IMAGES = 500


def measure_checkout(
    checkout: Path, directory: Path, args: argparse.Namespace
) -> Iterator[Figures]:
    """Training from an empty cache, training from a full one, and detection, in turn."""
    environment = ('PYTHONPATH', str(checkout)), ('MMLLOCNET_CACHE', str(directory / 'cache'))

    def run_tool(name: str, *arguments: object) -> Figures:
        job = 'harness.python', environment, checkout / 'tools' / name, *arguments
        return alternate(job, repeats=1, warm_up=0)[0]

    for work_dir in (directory / 'cold', directory / 'warm'):
        options = '--cfg-options', 'test_dataloader.dataset.indices=1000', *args.cfg_options
        paths = '--data-root', args.data_root, '--work-dir', work_dir
        figures = run_tool('train.py', checkout / CONFIG, *paths, *options)
        metrics = json.loads((work_dir / 'metrics.json').read_text())
        *_, last_stage = metrics['stages'].values()
        yield dict(figures, CorLoc=last_stage['CorLoc'], mAP=metrics['test']['voc/mAP'])
    images = sorted(args.data_root.glob('VOC2007/JPEGImages/*.jpg'))[:DETECTION_IMAGES]
    yield run_tool('detect.py', work_dir / 'model.pth', *images, '--out', directory / 'detections')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkout', type=Path, help='a clone at another commit')
    parser.add_argument('--data-root', type=Path, default=Path('data/VOCdevkit'))
    parser.add_argument('--cfg-options', nargs='+', default=[], help='for both checkouts')
    args = parser.parse_args()
    directory = Path('work_dirs/compare').absolute()
    shutil.rmtree(directory, ignore_errors=True)
    rows = zip(
        ('From an empty cache', 'From a full cache', f'Detection in {DETECTION_IMAGES} images'),
        measure_checkout(args.checkout.absolute(), directory / 'other', args),
        measure_checkout(REPO, directory / 'this', args),
    )
    print('| Work | Ratio | The other checkout | This one |\n|---|---|---|---|')
    for name, other, this in rows:
        cells = f'{other["seconds"] / this["seconds"]:.2f}', *map(format_figures, (other, this))
        print(f'| {name} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
