"""The manifest of an output directory: which files each command wrote, and their checksums."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import InputError
from .files import read_json, read_text, write_json

MANIFEST_FILE = '.mmllocnet-outputs.json'
# Entries are appended here during a run, so that a killed process leaves no unlisted file.
JOURNAL_FILE = '.mmllocnet-outputs.journal'


@dataclass
class OutputGroup:
    """The files that one command wrote.

    Attributes:
        is_dataset: They are an export, which readers must see entirely or not at all.
        is_standalone: The directory had no other images, so they may be read as its dataset.
        files: The size and SHA-256 digest of each, by POSIX path relative to the directory.
    """

    is_dataset: bool = False
    is_standalone: bool = False
    files: dict[str, tuple[int, str]] = field(default_factory=dict)


def read_manifest(directory: Path) -> dict[str, OutputGroup]:
    """Return the groups by command name. A directory without a manifest has none."""
    path, journal_path = directory / MANIFEST_FILE, directory / JOURNAL_FILE
    if not path.exists():
        return {}
    try:
        groups = {command: OutputGroup(**group) for command, group in read_json(path).items()}
        for line in read_text(journal_path).splitlines() if journal_path.exists() else ():
            # The last line may be incomplete.
            with suppress(json.JSONDecodeError):
                command, name, fingerprint = json.loads(line)
                groups[command].files[name] = fingerprint
        for group in groups.values():
            group.files = {name: (size, digest) for name, (size, digest) in group.files.items()}
            if any(Path(name).anchor or '..' in Path(name).parts for name in group.files):
                raise ValueError('it lists a path outside its directory')
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f'{path}: corrupt manifest ({error}). Delete it, and the output files that it lists.'
        ) from None
    return groups


def write_manifest(directory: Path, groups: dict[str, OutputGroup]) -> None:
    """Write the manifest, which supersedes the journal."""
    write_json(directory / MANIFEST_FILE, {name: asdict(group) for name, group in groups.items()})
    (directory / JOURNAL_FILE).unlink(missing_ok=True)


def append_to_journal(
    directory: Path, command: str, name: str, fingerprint: tuple[int, str]
) -> None:
    """Add a file to the group of ``command``, which the manifest must already have."""
    with open(directory / JOURNAL_FILE, 'a', encoding='utf-8') as journal:
        journal.write(json.dumps([command, name, fingerprint]) + '\n')


def list_generated_files(directory: Path, is_data_root: bool) -> set[str]:
    """Return the paths of the files that the manifest lists, and that are not input data.

    Input data is a file that the user has replaced, an export that the user has corrected, and
    a standalone export in the data root itself.
    """
    generated_paths: set[str] = set()
    for group in read_manifest(directory).values():
        if is_data_root and group.is_standalone:
            continue
        is_unchanged = {}
        for name, (size, _) in group.files.items():
            with suppress(OSError):
                is_unchanged[str(directory / name)] = os.path.getsize(directory / name) == size
        if not group.is_dataset or all(is_unchanged.values()):
            generated_paths.update(path for path in is_unchanged if is_unchanged[path])
    return generated_paths
