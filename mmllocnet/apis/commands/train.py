"""Train both phases from tags, then evaluate and write a report."""

import argparse

from .. import cli
from ..training import train


def add_arguments(parser: argparse.ArgumentParser, is_script: bool) -> None:
    cli.add_config_arguments(parser, positional_data_root=not is_script)
    parser.add_argument(
        '--resume',
        nargs='?',
        const=True,
        default=False,
        metavar='CHECKPOINT',
        help="continue from the work dir's latest checkpoint, or from the one named",
    )
    parser.add_argument('--overwrite', action='store_true', help='replace the run in the work dir')
    parser.add_argument('--amp', action='store_true', help='automatic mixed precision, on a GPU')


def run_command(args: argparse.Namespace) -> None:
    cfg = cli.config_from(args)
    if args.amp:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    train(cfg, args.resume, args.overwrite)
