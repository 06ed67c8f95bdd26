"""The faults of a dataset that can be found before training."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..utils.errors import InputError, raise_together
from ..utils.images import merge_bit_depths, verify_image
from ..utils.parallel import gather_shards, get_rank_shard, show_progress, thread_map
from .readers.catalog import NO_TAG, casefold_name
from .readers.duplicates import compute_content_keys

_MIN_IMAGES_PER_CLASS = 10
_MAX_LISTED_NAMES = 20
_NO_TAG_SYNONYMS = {'none', 'background', 'negative', 'negatives', 'empty', 'other', 'nothing', '-'}
_MAX_COMPARED_NAME_LENGTH = 100


def check_images(paths: Iterable[str]) -> int | None:
    """Decode every image, and report all that are missing or broken in one error.

    Returns:
        The least bit depth that fits all 16-bit images of undeclared range, or None if none is.
    """

    def check_image(path: str) -> tuple[int | None, str | None]:
        try:
            return verify_image(path).bit_depth, None
        except InputError as error:
            return None, str(error)

    shard = get_rank_shard(list(dict.fromkeys(paths)))
    results = gather_shards(
        show_progress(thread_map(check_image, shard), 'Checking images', len(shard))
    )
    raise_together('Missing or broken images', [error for _, error in results if error])
    return merge_bit_depths(*(bit_depth for bit_depth, _ in results))


def check_duplicates(
    train_infos: Sequence[dict[str, Any]], test_infos: Sequence[dict[str, Any]]
) -> list[str]:
    """Return warnings about identical files that have different tags, or are in both splits.

    ``test_infos`` that are just the training images count as no held-out split.
    """
    train_paths, test_paths = ({x['img_path'] for x in y} for y in (train_infos, test_infos))
    if test_paths == train_paths:
        test_infos = []
    content_keys = compute_content_keys(train_paths | test_paths)
    first_infos: dict[str, dict[str, Any]] = {}
    conflicts = []
    for info in train_infos:
        first = first_infos.setdefault(content_keys[info['img_path']], info)
        if first['tags'] != info['tags']:
            conflicts.append((first, info))
    leaks = [
        (first_infos[key], info)
        for info in test_infos
        if (key := content_keys[info['img_path']]) in first_infos
    ]
    problems = {
        'training images are identical to another, but have different tags': conflicts,
        'held-out images are identical to training images, which inflates the metrics': leaks,
    }
    return [
        f'{len(pairs)} {problem}: {" and ".join(info["img_path"] for info in pairs[0])}, ...'
        for problem, pairs in problems.items()
        if pairs
    ]


def count_tags(infos: Sequence[dict[str, Any]], classes: Sequence[str]) -> dict[str, int]:
    """Return the number of images that have each class."""
    counts = Counter(tag for info in infos for tag in info['tags'])
    return {name: counts[label] for label, name in enumerate(classes)}


def check_tags(counts: dict[str, int], total: int) -> list[str]:
    """Refuse tags from which nothing can be learned, and return warnings about doubtful ones.

    Args:
        counts: From :func:`count_tags`.
        total: The number of images.
    """
    if not any(counts.values()):
        raise InputError('No image has a tag.')
    universal = [name for name, count in counts.items() if count == total]
    if not any(0 < count < total for count in counts.values()):
        raise InputError(
            f'Every image is tagged "{universal[0]}", and a class is learned from the difference '
            f'between images with and without it. Add some without: with an empty tag cell, or in '
            f'a directory "{NO_TAG}".'
        )
    warnings = [f'Every image is tagged "{name}", so it cannot be learned.' for name in universal]
    if rare := [f'"{name}" ({n})' for name, n in counts.items() if n < _MIN_IMAGES_PER_CLASS]:
        omitted_count = len(rare) - _MAX_LISTED_NAMES
        ending = f' and {omitted_count} more classes' if omitted_count > 0 else ''
        warnings.append(
            f'Too few images to learn well: {", ".join(rare[:_MAX_LISTED_NAMES])}{ending}.'
        )
    warnings += [
        f'"{name}" is taken as a class. For "none of these", use "{NO_TAG}".'
        for name in counts
        if casefold_name(name) in _NO_TAG_SYNONYMS
    ]
    warnings += [
        f'"{name}" ({counts[name]}) may be a misspelling of "{other}".'
        for name, other in list(_find_misspellings(counts))[:_MAX_LISTED_NAMES]
    ]
    return warnings


def _find_misspellings(counts: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yield each name that is one typing error from a name that is at least twice as common.

    Such names have a variant in common, so no two names need to be compared directly.
    """
    variants = {name: _list_variants(casefold_name(name)) for name in counts}
    most_common: dict[str, str] = {}
    for name in sorted(counts, key=counts.__getitem__):
        most_common |= dict.fromkeys(variants[name], name)
    for name, count in counts.items():
        other = max((most_common[x] for x in variants[name]), key=counts.__getitem__, default=name)
        if counts[other] >= 2 * count > 0:
            yield name, other


def _list_variants(name: str) -> list[str]:
    """Return ``name`` with its letters sorted, and with each letter deleted.

    At least three letters must remain, or "cat" would match "car". Digits are never typing
    errors: "type 1" and "type 2" are two classes.
    """
    if len(name) > _MAX_COMPARED_NAME_LENGTH:
        return []
    digits = ''.join(filter(str.isdigit, name))
    variants = [name, f'{digits}/{"".join(sorted(name))}']
    if len(name) > 3:
        variants += [name[:i] + name[i + 1 :] for i, x in enumerate(name) if not x.isdigit()]
    return variants
