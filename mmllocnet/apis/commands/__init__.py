"""The ``mmllocnet`` command. The scripts in ``tools/`` run the same modules.

Each module has ``add_arguments(parser, is_script)`` and ``run_command(args)``. Its docstring is
its help text.
"""

import argparse
from typing import NoReturn

from ...version import __version__
from .. import cli
from . import check_data, detect, export, train

COMMANDS = {'check-data': check_data, 'train': train, 'detect': detect, 'export': export}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser, with a subparser for each of ``COMMANDS``."""
    parser = argparse.ArgumentParser(
        'mmllocnet', description='Boxes and a detector from image-level tags.'
    )
    parser.add_argument('--version', action='version', version=f'%(prog)s {__version__}')
    subparsers = parser.add_subparsers(dest='command', required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser, is_script=False)
    return parser


def main() -> NoReturn:
    """Run the command that ``sys.argv`` names, and exit."""
    args = build_parser().parse_args()
    cli.run(lambda: COMMANDS[args.command].run_command(args))
