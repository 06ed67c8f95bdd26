"""Run one of MMDetection's analysis scripts on a config. It gets all further arguments."""

import argparse

from mmllocnet.apis import cli
from mmllocnet.apis.mmdet_tools import MMDET_TOOLS, run_mmdet_tool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cli.add_config_arguments(parser, launchable=False)
    parser.add_argument('tool', choices=list(MMDET_TOOLS), help='the script')
    args, tool_arguments = parser.parse_known_args()
    run_mmdet_tool(cli.config_from(args), args.tool, tool_arguments)


if __name__ == '__main__':
    cli.run(main)
