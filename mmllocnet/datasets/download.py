"""Downloading PASCAL VOC from its organisers."""

import http.client
import os
import shutil
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from torchvision.datasets.utils import calculate_md5
from torchvision.datasets.voc import DATASET_YEAR_DICT
from tqdm import tqdm

from ..utils.errors import InputError

_ARCHIVES = {2007: ('2007', '2007-test'), 2012: ('2012',)}
_CHUNK_BYTES = 2**16


def download_voc(directory: Path, year: int = 2007) -> None:
    """Download and unpack a year into ``directory/VOCdevkit``. A second call resumes."""
    for name in _ARCHIVES[year]:
        archive = DATASET_YEAR_DICT[name]
        path = download(archive['url'], directory / archive['filename'], archive['md5'])
        _extract_archive(path, directory)


def _extract_archive(path: Path, directory: Path) -> None:
    """Extract the regular files of a tar archive, without their owners and permissions.

    ``extractall(filter='data')`` is as safe, but Python before 3.10.12 and 3.11.4 lacks it.
    """
    with tarfile.open(path) as archive:
        for member in archive:
            target = Path(os.path.abspath(directory / member.name))
            is_inside = target.is_relative_to(os.path.abspath(directory))
            if not is_inside or not (member.isfile() or member.isdir()):
                raise InputError(
                    f'{path}: "{member.name}" is not a regular file below {directory}.'
                )
            if source := archive.extractfile(member):
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, open(target, 'wb') as file:
                    shutil.copyfileobj(source, file)


def download(url: str, path: Path, md5: str) -> Path:
    """Download a file, resuming an earlier attempt. ``path`` appears once its checksum is right."""
    if path.is_file() and calculate_md5(path) == md5:
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f'{path.name}.part')
    try:
        _append_remaining_bytes(url, partial_path)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f'{url}: {error}. Run again to resume.') from None
    if (actual_md5 := calculate_md5(partial_path)) != md5:
        partial_path.unlink()
        raise InputError(f'{url}: the checksum is {actual_md5}, not {md5}. Run again to restart.')
    return partial_path.replace(path)


def _append_remaining_bytes(url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    request = urllib.request.Request(url, headers={'Range': f'bytes={offset}-'} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    # A server may ignore the range and send it all.
    offset = offset if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
    total = response.length and offset + response.length
    progress = tqdm(
        desc=partial_path.stem, total=total, initial=offset, unit='B', unit_scale=True, delay=1
    )
    with response, progress, open(partial_path, 'ab' if offset else 'wb') as file:
        while chunk := response.read(_CHUNK_BYTES):
            progress.update(file.write(chunk))
        if response.length:
            raise ConnectionError('the connection closed early')
