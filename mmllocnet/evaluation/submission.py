"""The files of a submission to the PASCAL VOC evaluation server."""

import io
import tarfile
from collections.abc import Mapping

import numpy as np

from .functional import Predictions

ARCHIVE_NAME = 'submission.tar.gz'


def get_submission_name(year: int, split: str, class_name: str) -> str:
    """A class's file. Competition 4 admits other training data, such as a backbone's ImageNet."""
    return f'results/VOC{year}/Main/comp4_det_{split}_{class_name}.txt'


def encode_submission(
    predictions: Mapping[str, Predictions], names_by_label: Mapping[int, str]
) -> dict[str, bytes]:
    """The content of each class's file and of their archive, by file name.

    Args:
        predictions: By image identifier, with boxes on the edges of the original's pixels.
        names_by_label: Each class's :func:`get_submission_name`.
    """
    lines: dict[int, list[str]] = {label: [] for label in names_by_label}
    for image_id, (boxes, labels, scores) in predictions.items():
        # VOC counts pixels from 1, and includes the last.
        corners = np.asarray(boxes) + [1, 1, 0, 0]
        for box, label, score in zip(corners.tolist(), labels.tolist(), scores.tolist()):
            if label in lines:
                # Nine significant digits keep float32 scores distinct, however small they are.
                fields = [image_id, f'{score:.9g}', *(f'{x:.2f}' for x in box)]
                lines[label].append(' '.join(fields) + '\n')
    files = {name: ''.join(lines[label]).encode() for label, name in names_by_label.items()}
    return {**files, ARCHIVE_NAME: _encode_archive(files)}


def _encode_archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode='w:gz') as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
