"""Proposal files of other projects, as float32 ``x1, y1, x2, y2`` on the pixels' edges."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io

from ...utils.errors import InputError, raise_together
from ...utils.images import read_image_shape
from ...utils.parallel import thread_map
from .catalog import Record

# Some generators overshoot the image by a pixel.
_TOLERANCE_PIXELS = 2


class Proposals(NamedTuple):
    """One image's ``(R, 4)`` boxes, and ``(R,)`` scores if the file has a finite one for each."""

    boxes: np.ndarray
    scores: np.ndarray | None


def read_proposals(source: Path, records: Sequence[Record]) -> list[Proposals]:
    """Each record's proposals, from a ``.mat``, a ``.pkl`` or a directory of ``.mat``.

    Raises:
        InputError: An image has none, or boxes do not fit their image.
    """
    try:
        get_proposals = _open_source(source, len(records))
        proposals = [get_proposals(index, record) for index, record in enumerate(records)]
    except InputError:
        raise
    except Exception as error:  # Damaged files fail in SciPy and pickle in many ways.
        raise InputError(f'{source}: not a proposal file that can be read: {error!r}') from None
    problems = []
    shapes = thread_map(read_image_shape, (record.path for record in records))
    for record, entry, (height, width) in zip(records, proposals, shapes):
        if entry is None or not len(boxes := entry.boxes):
            problems.append(f'{record.path}: no proposals')
            continue
        limits = np.array([width, height] * 2) + _TOLERANCE_PIXELS
        inside = (boxes >= -_TOLERANCE_PIXELS) & (boxes <= limits)
        if not (inside.all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
            extent = f'{boxes[:, 2].max():.0f} x {boxes[:, 3].max():.0f}'
            problems.append(f'{record.path}: {width} x {height} pixels, but boxes reach {extent}')
    raise_together(f'{source} has swapped axes, or is for other images', problems)
    return proposals


def _as_boxes(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32).reshape(-1, 4)


def _from_matlab(array: Any) -> np.ndarray:
    """From ``y1, x1, y2, x2``, counted from 1 and inclusive."""
    return _as_boxes(array)[:, [1, 0, 3, 2]] - np.array([1, 1, 0, 0], np.float32)


def _from_inclusive(array: Any) -> np.ndarray:
    """From ``x1, y1, x2, y2``, counted from 0 and inclusive."""
    return _as_boxes(array) + np.array([0, 0, 1, 1], np.float32)


def _make_proposals(boxes: np.ndarray, scores: Any) -> Proposals:
    """Scores are optional, so a placeholder in their field is no error."""
    values = np.asarray(scores).ravel()
    is_valid = values.dtype.kind in 'iuf' and len(values) == len(boxes)
    is_valid = is_valid and bool(np.isfinite(values).all())
    return Proposals(boxes, values.astype(np.float32) if is_valid else None)


def _zip_proposals(boxes: Iterable[np.ndarray], scores: Any) -> list[Proposals]:
    """Pair each image's boxes with its item of ``scores``, if that has one item per image."""
    boxes = list(boxes)
    if not (isinstance(scores, list | tuple) and len(scores) == len(boxes)):
        scores = [None] * len(boxes)
    return list(map(_make_proposals, boxes, scores))


def _open_source(source: Path, image_count: int) -> Callable[[int, Record], Any]:
    """A function from a record's index in the split, and the record, to its proposals or None."""
    if source.is_dir():
        return lambda _, record: _read_per_image_mat(source, record.path.stem)
    if source.suffix.lower() == '.mat':
        content = scipy.io.loadmat(source)
        scores = list(np.ravel(content.get('boxScores', ())))
        entries = _zip_proposals(map(_from_matlab, content['boxes'].ravel()), scores)
        if 'images' in content:  # Edge Boxes.
            names = [Path(str(name.item())).stem for name in content['images'].ravel()]
            named = dict(zip(names, entries, strict=True))
            return lambda _, record: named.get(record.path.stem)
        if len(entries) != image_count:  # Selective Search has only the split's order.
            raise InputError(
                f'{source} has {len(entries)} entries, and the split {image_count} images.'
            )
        return lambda index, _: entries[index]

    with open(source, 'rb') as file:
        content = _ArrayUnpickler(file, encoding='latin1').load()
    if 'boxes' in content:  # Detectron, which numbers VOC's images by their names.
        ids = map(_normalize_image_id, content['ids' if 'ids' in content else 'indexes'])
        entries = _zip_proposals(map(_from_inclusive, content['boxes']), content.get('scores'))
        by_id = dict(zip(ids, entries, strict=True))
        return lambda _, x: by_id.get(
            _normalize_image_id(x.path.stem if x.image_id is None else x.image_id)
        )
    by_path = {
        Path(path).parts[-2:]: _make_proposals(_as_boxes(entry['bboxes']), entry.get('scores'))
        for path, entry in content.items()
    }
    return lambda _, x: by_path.get(x.path.parts[-2:], by_path.get(x.path.parts[-1:]))


def _normalize_image_id(image_id: Any) -> str:
    return (
        str(image_id if isinstance(image_id, str) else int(np.asarray(image_id)))
        .replace('_', '')
        .lstrip('0')
    )


def _read_per_image_mat(directory: Path, stem: str) -> Proposals | None:
    for path in (directory / f'{stem}.mat', directory / f'{stem}_boxes.mat'):
        if path.is_file():
            content = scipy.io.loadmat(path)
            # MCG's files have scores, and those of the Fast R-CNN demo do not.
            convert_boxes = _from_matlab if 'scores' in content else _from_inclusive
            return _make_proposals(convert_boxes(content['boxes']), content.get('scores'))
    return None


class _PickledDtype:
    """Replaces a pickled dtype. Only numbers are admitted: object arrays hold pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in 'iuf':
            raise pickle.UnpicklingError(f'arrays of {self.dtype} are refused')

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _from_buffer(data: Any, kind: _PickledDtype, shape: Any = (), order: Any = 'C') -> np.ndarray:
    data = data.encode('latin1') if isinstance(data, str) else data
    return np.frombuffer(data, kind.dtype).reshape(shape, order=order)


class _PickledArray:
    """Replaces a pickled array."""

    def __init__(self, *arguments: Any) -> None:
        self._array = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self._array = _from_buffer(data, kind, shape, 'F' if is_fortran else 'C')

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._array.astype(dtype or self._array.dtype)


def _rebuild_array(*arguments: Any) -> _PickledArray:
    array = _PickledArray()
    array._array = _from_buffer(*arguments)
    return array


class _ArrayUnpickler(pickle.Unpickler):
    """Reads plain data and arrays of numbers, and calls nothing that the file names."""

    SUBSTITUTES = {
        'dtype': _PickledDtype,
        'ndarray': _PickledArray,
        '_reconstruct': _PickledArray,
        '_frombuffer': _rebuild_array,
        'scalar': lambda kind, data: _from_buffer(data, kind).item(),
        'encode': lambda text, _: text.encode('latin1'),
        'bytes': lambda: b'',
        'OrderedDict': OrderedDict,
    }

    def find_class(self, module: str, name: str) -> Any:
        if name not in self.SUBSTITUTES:
            raise pickle.UnpicklingError(f'{module}.{name} is refused: only arrays are read')
        return self.SUBSTITUTES[name]
