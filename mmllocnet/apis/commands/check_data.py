"""Name the layout of a dataset, count its images by class, and list its faults."""

import argparse

from .. import cli
from ..data_check import check_data


def add_arguments(parser: argparse.ArgumentParser, is_script: bool) -> None:
    cli.add_config_arguments(parser, launchable=False, positional_data_root=not is_script)


def run_command(args: argparse.Namespace) -> None:
    for line in check_data(cli.config_from(args)):
        print(line, flush=True)
