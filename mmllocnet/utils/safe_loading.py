"""A guard for libraries that call ``torch.load`` on a user's weights file."""

import os
import pickle
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import torch

from .errors import InputError

_patch_lock = threading.RLock()


@contextmanager
def restrict_torch_load() -> Iterator[None]:
    """Within the block, ``torch.load`` admits only tensors and plain data, whoever calls it.

    MMEngine's ``Pretrained`` initialiser, ``torch.hub`` and several mmdet backbones call it with
    no restriction, and have no option for one.

    Raises:
        InputError: A file holds anything else.
    """
    with _patch_lock:
        original_load = torch.load

        def load_weights_only(f: Any, map_location: Any = None, **options: Any) -> Any:
            try:
                _check_container(f)
                return original_load(f, map_location, **{**options, 'weights_only': True})
            except pickle.UnpicklingError:
                raise InputError(
                    f'{f}: holds more than tensors and plain data, so it is refused'
                ) from None

        torch.load = load_weights_only  # type: ignore[assignment]
        try:
            yield
        finally:
            torch.load = original_load


def _check_container(source: Any) -> None:
    """Refuse TorchScript and tar archives, for which torch before 2.6 ignores ``weights_only``."""
    with ExitStack() as stack:
        is_path = isinstance(source, str | os.PathLike)
        file: IO[bytes] = stack.enter_context(open(source, 'rb')) if is_path else source
        position = file.tell()
        stack.callback(file.seek, position)
        is_zip = file.read(4) == b'PK\x03\x04'
        file.seek(position)
        if is_zip:
            try:
                names = zipfile.ZipFile(file).namelist()
            except zipfile.BadZipFile:
                raise InputError(f'{source}: not a weights file, or a damaged one') from None
            if any(name.lower().endswith('constants.pkl') for name in names):
                raise pickle.UnpicklingError
        elif tarfile.is_tarfile(file):
            raise pickle.UnpicklingError
