"""Write found boxes for a labelling tool or another detector."""

import argparse

from mmllocnet.apis import cli
from mmllocnet.apis.exporting import FORMATS, export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('source', help='localizations.json or detections.json')
    parser.add_argument('--format', choices=FORMATS, required=True)
    parser.add_argument('--out', required=True, help='the folder to write to')
    parser.add_argument('--score-thr', type=float, default=0.0, help='leave out weaker boxes')
    parser.add_argument('--overwrite', action='store_true', help='replace files that are there')
    args = parser.parse_args()
    count = export(args.source, args.out, args.format, args.score_thr, args.overwrite)
    print(f'Wrote {count} boxes to {args.out}')


if __name__ == '__main__':
    cli.run(main)
