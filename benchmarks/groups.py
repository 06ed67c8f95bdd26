"""The command line that the timing scripts share: named groups of rows, printed as they finish."""

import argparse
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .harness import alternate, format_figures

DIRECTORY = Path('work_dirs/bench').absolute()
SMALL_SET, LARGE_SET = DIRECTORY / '1x', DIRECTORY / '10x'
MODEL = LARGE_SET.with_suffix('.run') / 'model.pth'

# A name, then one job's figures, or those of a ratio's numerator and denominator.
Row = tuple[Any, ...]


def run_groups(
    description: str | None, groups: Sequence[Callable[[], Iterator[Row]]], write_inputs: bool
) -> None:
    """Print the rows of all groups or of one. Ratios are saved to ``work_dirs/bench.json``."""
    names = {group.__name__.removeprefix('time_'): group for group in groups}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('--only', choices=names, help='one group of rows')
    if write_inputs:
        parser.add_argument('--data-root', help='a VOCdevkit directory (default: synthetic scenes)')
    args = parser.parse_args()
    os.environ['MMLLOCNET_CACHE'] = str(DIRECTORY / 'cache')
    if write_inputs:
        alternate(('inputs.write', DIRECTORY, args.data_root), repeats=1, warm_up=0)

    ratios = {}
    for group in [names[args.only]] if args.only else groups:
        for name, *figures in group():
            cells = list(map(format_figures, figures))
            if len(figures) == 2:
                for key, suffix in (('seconds', ''), ('gigabytes', '_memory')):
                    ratios[name + suffix] = round(figures[0][key] / figures[1][key], 2)
                DIRECTORY.with_suffix('.json').write_text(json.dumps(ratios, indent=2))
                cells.insert(0, str(ratios[name]))
            print(f'| {name} | {" | ".join(cells)} |', flush=True)
