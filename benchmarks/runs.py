"""Training runs for the tables of accuracy. A run that has finished is not repeated."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

REPO = Path(__file__).parents[1]


def train_once(
    config: Path,
    data_root: Path,
    work_dir: Path,
    options: Sequence[str],
    module: str = 'tools.train',
) -> dict[str, Any]:
    """The content of the run's ``metrics.json``."""
    if not (work_dir / 'metrics.json').exists():
        command = [sys.executable, '-m', module, config.absolute(), '--overwrite']
        command += ['--data-root', data_root.absolute(), '--work-dir', work_dir.absolute()]
        command += ['--cfg-options', *options] if options else []
        subprocess.run(command, stdout=sys.stderr, check=True, cwd=REPO)
    return json.loads((work_dir / 'metrics.json').read_text())
