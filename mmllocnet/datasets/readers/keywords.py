"""Keywords inside the images or in XMP sidecars, as image managers write them."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from ...utils.errors import InputError, raise_together
from ...utils.image_metadata import parse_xmp_keywords, read_image_keywords
from ...utils.parallel import show_progress
from .catalog import NO_TAG, Catalog, Record, casefold_name
from .image_index import ImageIndex
from .source import LabelSource

# Detection opens at most this many images, evenly spaced.
_PROBED_IMAGE_COUNT = 1000


def find_keyword_sources(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield a source if any of the probed images has a keyword."""
    sidecars = {str(path.with_suffix('')): path for path in index.get_files('.xmp')}
    for image in index.images[:: len(index.images) // _PROBED_IMAGE_COUNT + 1]:
        with contextlib.suppress(InputError):
            if _read_keywords(image, _find_sidecar(image, sidecars)):
                read = partial(_read_catalog, index, sidecars)
                yield LabelSource('keywords', 'image keywords', [], read)
                return


def _find_sidecar(image: Path, sidecars: Mapping[str, Path]) -> Path | None:
    """Return ``a.jpg.xmp`` (digiKam, darktable), or else ``a.xmp`` (Lightroom)."""
    return sidecars.get(str(image)) or sidecars.get(str(image.with_suffix('')))


def _read_keywords(image: Path, sidecar: Path | None) -> list[str]:
    """Return the sidecar's keywords, which are newer if it has any, or else the image's."""
    if sidecar is not None:
        try:
            if (keywords := parse_xmp_keywords(sidecar.read_bytes())) is not None:
                return keywords
        except (InputError, OSError) as error:
            raise InputError(f'{sidecar}: {error}') from None
    return read_image_keywords(image) or []


def _read_catalog(index: ImageIndex, sidecars: Mapping[str, Path]) -> Catalog:
    records, problems = [], []
    for image in show_progress(index.images, 'Reading keywords'):
        try:
            keywords = _read_keywords(image, _find_sidecar(image, sidecars))
            records.append(Record(image, tuple(x for x in keywords if casefold_name(x) != NO_TAG)))
        except InputError as error:
            problems.append(str(error))
    raise_together('Keywords that cannot be read', problems)
    return Catalog(records)
