"""Running the command-line tools inside the test process."""

import runpy
import sys

import pytest
from toy import REPO


def run_tool(monkeypatch, name, *args):
    """Run ``tools/<name>``, and return its exit status or error message."""
    monkeypatch.setattr(sys, 'argv', [name, *map(str, args)])
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(REPO / 'tools' / name), run_name='__main__')
    return caught.value.code


def list_files(directory):
    """Return the relative paths of the files under ``directory`` that are not hidden."""
    paths = (path for path in directory.rglob('[!.]*') if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)
