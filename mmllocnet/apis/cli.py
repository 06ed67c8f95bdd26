"""What the command-line tools share."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from mmengine.config import Config, DictAction

from ..utils.errors import InputError
from .config import load_config, set_layout
from .process import configure_process

DEFAULT_CONFIG = 'ml-locnet_dinov2-s_custom'
# How a misspelt key or type comes out of MMEngine's registries.
_CONFIG_MISTAKE = re.compile(r'unexpected keyword argument|is not in the .* registry')


def run(main: Callable[[], int | None]) -> NoReturn:
    """Run a tool. A user's mistake ends it with one message and no traceback."""
    configure_process()
    # What has been imported lasts to the end, and scanning it would slow the exit by a second.
    gc.freeze()
    try:
        sys.exit(main())
    except (InputError, OSError) as error:
        sys.exit(f'error: {error}')
    except (KeyError, TypeError) as error:
        if not _CONFIG_MISTAKE.search(str(error)):
            raise
        sys.exit(f'error: in the config: {error.args[0]}')
    except KeyboardInterrupt:
        print('interrupted', file=sys.stderr)
        sys.exit(130)


def run_script(command: ModuleType) -> None:
    """Run a module of :mod:`.commands` on ``sys.argv``, as a script in ``tools/``."""
    parser = argparse.ArgumentParser(description=command.__doc__)
    command.add_arguments(parser, is_script=True)
    command.run_command(parser.parse_args())


def config_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser of a config and the options that change it."""
    parser = argparse.ArgumentParser(description=description)
    add_config_arguments(parser)
    return parser


def add_config_arguments(
    parser: argparse.ArgumentParser, launchable: bool = True, positional_data_root: bool = False
) -> None:
    """Add a config and the options that change it.

    Args:
        parser: The parser to extend.
        launchable: Add the work directory, the device and the launcher.
        positional_data_root: Take ``DATA_ROOT [--config CONFIG]``, where mim requires
            ``CONFIG [--data-root DATA_ROOT]``.
    """
    config_help = "a config file, or a shipped config's name"
    data_root_help = 'VOCdevkit, a COCO root, or your own directory'
    if positional_data_root:
        parser.add_argument('data_root', metavar='DATA_ROOT', help=data_root_help)
        parser.add_argument(
            '--config', default=DEFAULT_CONFIG, help=f'{config_help} (default: %(default)s)'
        )
    else:
        parser.add_argument('config', help=config_help)
        parser.add_argument('--data-root', help=data_root_help)
    parser.add_argument('--layout', help='how to read a directory that fits several layouts')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='values to replace in the config',
    )
    if launchable:
        parser.add_argument(
            '--work-dir', help='for logs and results (default: work_dirs/<config name>)'
        )
        parser.add_argument('--device', help='cpu, cuda or cuda:N (default: a GPU if there is one)')
        parser.add_argument(
            '--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none'
        )
        # torch.distributed.launch, which mim uses, passes this.
        parser.add_argument('--local_rank', '--local-rank', default='0', help=argparse.SUPPRESS)


def config_from(args: argparse.Namespace) -> Config:
    """The config that the arguments of :func:`add_config_arguments` describe."""
    cfg = load_config(
        args.config, args.data_root, getattr(args, 'work_dir', None), args.cfg_options
    )
    if args.layout is not None:
        set_layout(cfg, args.layout)
    if getattr(args, 'device', None) is not None:
        cfg.device = args.device
    if getattr(args, 'launcher', 'none') != 'none':
        cfg.launcher = args.launcher
        os.environ.setdefault('LOCAL_RANK', args.local_rank)
    return cfg
