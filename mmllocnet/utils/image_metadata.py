"""Keywords that image managers store inside image files and in XMP sidecars."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from .decoders import open_image
from .errors import InputError
from .files import PathLike

_NAMESPACES = {
    'rdf': 'http://www.w3.org/1999/02/22-rdf-syntax-ns#',
    'dc': 'http://purl.org/dc/elements/1.1/',
    'lr': 'http://ns.adobe.com/lightroom/1.0/',
    'digiKam': 'http://www.digikam.org/ns/1.0/',
}
# The XMP properties that hold keywords, each with the separator of its hierarchy levels.
_LEVEL_SEPARATORS = {'dc:subject': '|', 'lr:hierarchicalSubject': '|', 'digiKam:TagsList': '/'}
# The roots of the hierarchies in which darktable and digiKam keep their own state.
_INTERNAL_ROOTS = ('darktable', '_Digikam_Internal_Tags_')
# The tag marker, record 2 and dataset 25, before a two-byte length.
_IPTC_KEYWORD = re.compile(rb'\x1c\x02\x19(..)', re.DOTALL)


def read_image_keywords(path: PathLike) -> list[str] | None:
    """Return an image's embedded keywords, or None if it has no keyword field.

    The first field present of XMP, IPTC and ``XPKeywords`` is used: the older ones are copies
    that may be stale or truncated.

    Raises:
        InputError: The file is missing or unsupported, or its XMP keywords are malformed.
    """
    with open_image(path) as decoder:
        # A malformed packet without keywords is no reason to refuse the image.
        has_xmp_keywords = re.search(rb'[sS]ubject|TagsList', decoder.xmp)
        if has_xmp_keywords and (keywords := parse_xmp_keywords(decoder.xmp)) is not None:
            return keywords
        if keywords := _parse_iptc_keywords(decoder.iptc):
            return keywords
        if decoder.xp_keywords is not None:
            text = decoder.xp_keywords.decode('utf-16-le', errors='replace')
            return _deduplicate(text.rstrip('\0').split(';'))
    return None


def parse_xmp_keywords(data: bytes) -> list[str] | None:
    """Return the keywords of an XMP packet or sidecar, or None if it has no keyword property.

    A hierarchical keyword gives its leaf. Its ancestors, which Lightroom and darktable repeat in
    ``dc:subject``, and the applications' internal keywords are omitted.

    Raises:
        InputError: ``data`` is not well-formed XML. The message does not name the file.
    """
    try:
        root = ElementTree.fromstring(data.strip(b'\0 \t\r\n'))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f'not valid XMP: {error}') from None
    elements = {name: root.findall(f'.//{name}', _NAMESPACES) for name in _LEVEL_SEPARATORS}
    if not any(elements.values()):
        return None
    if elements['lr:hierarchicalSubject']:
        # digiKam writes both, and its own separator is ambiguous in a keyword such as "N/A".
        elements['digiKam:TagsList'] = []
    flat_keywords: list[str] = []
    hierarchies: list[tuple[str, ...]] = []
    for name, separator in _LEVEL_SEPARATORS.items():
        for element in elements[name]:
            for item in element.findall('.//rdf:li', _NAMESPACES) or [element]:
                levels = tuple(level.strip() for level in (item.text or '').split(separator))
                if name == 'dc:subject' and len(levels) == 1:
                    flat_keywords += levels
                else:
                    hierarchies.append(levels)
    ancestors = {levels[:depth] for levels in hierarchies for depth in range(1, len(levels))}
    leaves = [x[-1] for x in hierarchies if x[0] not in _INTERNAL_ROOTS and x not in ancestors]
    level_names = {level for levels in hierarchies for level in levels}
    return _deduplicate([*leaves, *(name for name in flat_keywords if name not in level_names)])


def _parse_iptc_keywords(records: bytes) -> list[str]:
    values = [
        records[match.end() : match.end() + int.from_bytes(match[1], 'big')]
        for match in _IPTC_KEYWORD.finditer(records)
    ]
    # The Metadata Working Group's rule: UTF-8 where that is valid, else Windows-1252.
    try:
        return _deduplicate(value.decode() for value in values)
    except UnicodeDecodeError:
        return _deduplicate(value.decode('cp1252', errors='replace') for value in values)


def _deduplicate(keywords: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, keywords))))
