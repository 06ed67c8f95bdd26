"""Export predicted boxes for a labelling tool or another detector."""

import argparse

from ..exporting import FORMATS, export


def add_arguments(parser: argparse.ArgumentParser, is_script: bool) -> None:
    parser.add_argument('source', help='localizations.json or detections.json')
    parser.add_argument('--format', choices=FORMATS, required=True)
    parser.add_argument('--out', required=True, help='the output directory')
    parser.add_argument(
        '--score-thr', type=float, default=0.0, help='omit boxes that score less (0 to 1)'
    )
    parser.add_argument(
        '--overwrite',
        action='store_true',
        help='replace an earlier export, including corrections to it',
    )
    parser.add_argument(
        '--image-root',
        metavar='DIR',
        help="the base directory of the source's file names (default: the one that it records)",
    )


def run_command(args: argparse.Namespace) -> None:
    box_count = export(
        args.source, args.out, args.format, args.score_thr, args.overwrite, args.image_root
    )
    print(f'Wrote {box_count} boxes to {args.out}')
