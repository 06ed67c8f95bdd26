"""Download PASCAL VOC from its official address, with checksums. Run it again to resume."""

import argparse
from pathlib import Path

from mmllocnet.apis import cli
from mmllocnet.datasets.download import download_voc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--year', type=int, choices=[2007, 2012], default=2007)
    parser.add_argument('--out', type=Path, default=Path('data'), help='VOCdevkit is made in it')
    args = parser.parse_args()
    download_voc(args.out, args.year)
    print(f'VOC {args.year} is in {args.out / "VOCdevkit"}')


if __name__ == '__main__':
    cli.run(main)
