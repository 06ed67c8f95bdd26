"""Selecting a font that has the glyphs of a class name."""

import importlib.util
import logging
import threading
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from mmengine.logging import print_log
from PIL import ImageFont

# An optional dependency, whose font covers Chinese, Japanese and Korean.
_CJK_FONT_PACKAGE = 'noto_cjk_sans_jp_regular'
_caption_lock = threading.Lock()


def resolve_caption(name: str, fallback: str) -> tuple[str, str]:
    """Return ``name`` and the path of a font that can draw it.

    If no font can, warn once, and return the ASCII text ``fallback`` and the default font.
    """
    with _caption_lock:
        return _resolve_caption(name, fallback)


@lru_cache(maxsize=64)
def load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    """Return the font at ``path`` with a ``size`` in pixels."""
    return ImageFont.truetype(path, size)


@cache
def _resolve_caption(name: str, fallback: str) -> tuple[str, str]:
    caption = ' '.join(unicodedata.normalize('NFC', name).split())
    code_points = set(map(ord, f'{caption} 0123456789.'))
    for path in _iter_font_paths():
        if code_points <= _read_code_points(path):
            return caption, path
    print_log(
        f'No installed font can draw the class name "{name}", so images show "{fallback}". '
        f'Install a font for its script; for CJK, run: pip install {_CJK_FONT_PACKAGE}',
        'current',
        logging.WARNING,
    )
    return fallback, next(_iter_font_paths())


def _iter_font_paths() -> Iterator[str]:
    """Yield the default font, the CJK package's font, and then the system's."""
    yield str(Path(matplotlib.get_data_path(), 'fonts/ttf/DejaVuSans.ttf'))
    spec = importlib.util.find_spec(_CJK_FONT_PACKAGE)
    for directory in (spec and spec.submodule_search_locations) or ():
        yield from map(str, Path(directory).glob('*.otf'))
    yield from _list_system_fonts()


@cache
def _list_system_fonts() -> list[str]:
    # Importing the font manager scans the system's fonts, which few class names need.
    from matplotlib.font_manager import findSystemFonts

    # A "last resort" font maps every code point to a placeholder square.
    paths = [path for path in findSystemFonts() if 'lastresort' not in path.lower()]
    return sorted(paths, key=lambda path: ('Sans' not in path, 'Regular' not in path, path))


@cache
def _read_code_points(path: str) -> frozenset[int]:
    """Return the code points of a scalable font, or none if Pillow cannot draw with it."""
    try:
        ImageFont.truetype(path, 13)
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
