"""A run's work directory: its lock, and which of its files training may remove."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from safetensors import SafetensorError, safe_open

from ..engine.checkpoints import MODEL_FILE, list_epoch_checkpoints, read_checkpoint
from ..engine.output_hook import HEATMAPS_FILE
from ..utils.coco import LOCALIZATIONS_FILE, PREDICTIONS_DESCRIPTION
from ..utils.errors import InputError
from ..utils.files import PARTIAL_SUFFIX, read_json, read_text, write_text
from ..utils.plain_config import get_value
from .report import METRICS_FILE, REPORT_FILE, is_report

T = TypeVar('T')

LOCK_FILE = '.train.lock'
_CONFIG_HEADER = '# Written by mmllocnet: the settings of the run in this directory.\n'
# Format 1 has no header, but has the visualizer name that ``build_runner`` generates.
_CONFIG_SIGNATURE = re.compile(rf'\A{re.escape(_CONFIG_HEADER)}|visualizer-[0-9a-f]{{32}}')


def _is_heatmap_file(path: Path) -> bool:
    with safe_open(path, 'numpy') as file:
        return set(file.keys()) == {'heatmaps', 'image_ids', 'category_ids'}


# By content, whether training wrote a file. ``model.pth`` is first: it marks a finished run.
_RESULT_SIGNATURES: dict[str, Callable[[Path], Any]] = {
    MODEL_FILE: read_checkpoint,
    REPORT_FILE: is_report,
    METRICS_FILE: lambda path: {'stages', 'train', 'test'} <= set(read_json(path)),
    LOCALIZATIONS_FILE: lambda path: (
        get_value(read_json(path), ('info', 'description')) == PREDICTIONS_DESCRIPTION
    ),
    HEATMAPS_FILE: _is_heatmap_file,
    'last_checkpoint': lambda path: re.fullmatch(r'.*_\d+\.pth', read_text(path)),
}


def run_on_main_rank(function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0. Every rank gets its result, or raises its input error."""
    outcome: list[Any] = [None, None]
    if is_main_process():
        try:
            outcome[0] = function()
        except (InputError, OSError) as error:
            outcome[1] = error
    broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


class WorkDirectory:
    """The directory ``cfg.work_dir``. Only rank 0 may call the methods, except :meth:`unlock`.

    Args:
        cfg: The run's config.
        resume: Continue from the latest checkpoint, if any, or from the one named.
        overwrite: Replace another run.
    """

    def __init__(self, cfg: Config, resume: bool | str, overwrite: bool) -> None:
        self.path, self._resume, self._overwrite = Path(cfg.work_dir), resume, overwrite
        self._config_source = Path(cfg.filename) if cfg.filename else None
        self._config_path = self.path / Path(cfg.filename or 'config.py').name
        self._lock: FileLock | None = None

    def select_checkpoint(self) -> Path | None:
        """The checkpoint to resume from, after checking that no file would be lost.

        It creates nothing, so that a mistake found later leaves no directory behind.
        """
        if (self.path / LOCK_FILE).exists():
            self._acquire_lock()
        checkpoints = list_epoch_checkpoints(self.path)
        checkpoint = None if isinstance(self._resume, bool) else Path(self._resume)
        if self._resume and checkpoints and (checkpoint is None or self._contains(checkpoint)):
            checkpoint = checkpoint or checkpoints[-1]
        elif not self._overwrite and (self.path / MODEL_FILE).exists():
            raise InputError(
                f'{self.path} holds a finished model. Choose another --work-dir, or replace it '
                'with --overwrite.'
            )
        elif not self._overwrite and checkpoints:
            raise InputError(
                f'{self.path} holds an unfinished run. Continue it with --resume, or start again '
                'with --overwrite.'
            )
        self._list_obsolete_files(checkpoint)
        return checkpoint

    def lock(self, checkpoint: Path | None) -> None:
        """Exclude other runs, and check that none has started since :meth:`select_checkpoint`."""
        if self._lock is None:
            self._acquire_lock()
            if self.select_checkpoint() != checkpoint:
                raise InputError(f'Another run has just written to {self.path}. Try again.')

    def unlock(self) -> None:
        """Release the lock, if this rank holds it. The system does so for a killed process."""
        if self._lock is not None:
            self._lock.release()

    def start_run(self, cfg: Config, checkpoint: Path | None) -> None:
        """Remove the earlier results and all that follows ``checkpoint``, and write ``cfg``."""
        for path in self._list_obsolete_files(checkpoint):
            path.unlink()
        # It remains only if the run was started from it, and may then hold the user's edits.
        if not self._config_path.exists():
            header = _CONFIG_HEADER if self._config_path.suffix == '.py' else ''
            write_text(self._config_path, header + cfg.dump())

    def _acquire_lock(self) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / LOCK_FILE)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise InputError(
                    f'Another run is using {self.path}. Wait for it, or choose another --work-dir.'
                ) from None

    def _contains(self, path: Path) -> bool:
        return path.parent.resolve() == self.path.resolve()

    def _list_obsolete_files(self, checkpoint: Path | None) -> list[Path]:
        """The files that a run from ``checkpoint`` replaces. It refuses if any is the user's."""
        checkpoints = list_epoch_checkpoints(self.path)
        if checkpoint is not None and self._contains(checkpoint):
            names = [path.name for path in checkpoints]
            is_listed = checkpoint.name in names
            checkpoints = checkpoints[names.index(checkpoint.name) + 1 :] if is_listed else []
        signatures = {self.path / name: check for name, check in _RESULT_SIGNATURES.items()}
        signatures.update(dict.fromkeys(reversed(checkpoints), read_checkpoint))
        signatures[self._config_path] = lambda path: _CONFIG_SIGNATURE.search(read_text(path))
        paths = [path for path in signatures if path.exists()]
        if foreign := [path.name for path in paths if not _has_signature(path, signatures[path])]:
            raise InputError(
                f'Training would replace files in {self.path} that it did not write: '
                f'{", ".join(foreign)}. Move them, or choose another --work-dir.'
            )
        if self._config_source is not None and self._contains(self._config_source):
            paths = [path for path in paths if path != self._config_path]
        return [*paths, *self.path.glob(f'.{"[0-9a-f]" * 32}{PARTIAL_SUFFIX}')]


def _has_signature(path: Path, check: Callable[[Path], Any]) -> bool:
    try:
        # An empty file has nothing to lose.
        return path.is_file() and (path.stat().st_size == 0 or bool(check(path)))
    except (InputError, SafetensorError, TypeError):
        return False
