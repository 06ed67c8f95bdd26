"""The append-only record of a detection run, from which an interrupted run resumes."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_JOURNAL_NAME = '.mmllocnet-detections-{}.jsonl'


@dataclass
class ImageRecord:
    """The detections in one image or video frame, as plain data.

    Attributes:
        file_name: The input file, relative to the image root.
        file_version: From :func:`get_file_version`, before the file was read.
        frame_index: None for an image.
        time_seconds: The frame's time, if it has one.
        shape: The upright ``(height, width)``.
        boxes: ``(N, 4)`` as ``x1, y1, x2, y2`` in its pixels.
        labels: ``(N,)``.
        scores: ``(N,)``.
        drawing_digest: The SHA-256 digest of its drawing, or None if it was not drawn.
    """

    file_name: str
    file_version: str
    frame_index: int | None
    time_seconds: float | None
    shape: list[int]
    boxes: list[list[float]]
    labels: list[int]
    scores: list[float]
    drawing_digest: str | None = None


@dataclass
class VideoRecord:
    """The length of a video that was decoded to its end without an error."""

    file_name: str
    file_version: str
    frame_count: int


def get_file_version(path: Path) -> str:
    """Return a string that changes when the file is modified or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return ''
    return f'{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}'


class DetectionJournal:
    """A JSON Lines file of records. The caller must hold the output directory's lock.

    Args:
        directory: The output directory.
        settings_hash: Of all that the records depend on besides their input files. It is part of
            the file's name, so records of other settings are never read.

    Attributes:
        stale_paths: The journals of other settings, which the first :meth:`append_record` deletes.
    """

    def __init__(self, directory: Path, settings_hash: str) -> None:
        self.path = directory / _JOURNAL_NAME.format(settings_hash)
        self.stale_paths = set(directory.glob(_JOURNAL_NAME.format('*'))) - {self.path}

    def read_records(self) -> list[ImageRecord | VideoRecord]:
        """Return the records, oldest first, without those that a kill left incomplete."""
        records = []
        with suppress(FileNotFoundError), open(self.path, 'rb') as file:
            for line in file:
                with suppress(TypeError, ValueError):
                    fields = json.loads(line)
                    record_class = VideoRecord if 'frame_count' in fields else ImageRecord
                    records.append(record_class(**fields))
        return records

    def append_record(self, record: ImageRecord | VideoRecord) -> None:
        """Hand ``record`` to the operating system, so that it survives SIGKILL."""
        while self.stale_paths:
            self.stale_paths.pop().unlink(missing_ok=True)
        with open(self.path, 'a', encoding='ascii') as file:
            # The leading newline terminates an incomplete record of an earlier run.
            file.write('\n' + json.dumps(vars(record)))

    def delete_file(self) -> None:
        """Delete the journal, so that the next run starts from the first input."""
        self.path.unlink(missing_ok=True)
