"""Resumable detection from images, videos and directories to an output directory."""

import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mmengine.logging import print_log

from ..utils.cache import compute_hash
from ..utils.coco import DETECTIONS_FILE, CocoFile
from ..utils.errors import InputError
from ..utils.files import PARTIAL_SUFFIX, PathLike, get_relative_path
from ..utils.images import IMAGE_SUFFIXES
from ..utils.output_directory import OutputDirectory
from ..utils.output_names import assign_output_names
from ..utils.parallel import count_usable_cores, show_progress
from ..utils.signals import defer_termination
from ..utils.videos import format_frame_name, is_video, read_frames
from ..utils.walk import walk_files
from .detection_journal import DetectionJournal, ImageRecord, VideoRecord, get_file_version
from .drawing import assign_drawing_names, encode_jpeg
from .inference import Detections, Detector
from .object_counts import OBJECT_COUNTS_FILE, encode_object_counts

DRAWINGS_DIRECTORY = 'pictures'
DEFAULT_FRAME_STRIDE = 30
# Each holds a full-size frame, and is not yet in the journal.
_MAX_PENDING_DRAWINGS = 16


class DetectionSummary(NamedTuple):
    """The numbers of images and video frames with results, and each unreadable file's error."""

    image_count: int
    frame_count: int
    errors: list[str]


def list_input_files(inputs: Sequence[PathLike]) -> tuple[Path, list[Path]]:
    """Return the common directory of ``inputs``, and the distinct images and videos in them."""
    paths = [Path(os.path.abspath(path)) for path in inputs]
    file_paths = [x for path in paths for x in (_find_media(path) if path.is_dir() else [path])]
    if not any(map(os.path.exists, file_paths)):
        raise InputError(f'No images or videos found in {", ".join(map(str, inputs))}')
    image_root = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
    return Path(image_root), list(dict.fromkeys(file_paths))


def detect_to_directory(
    detector: Detector,
    image_root: Path,
    input_paths: Sequence[Path],
    output_directory: PathLike,
    draw: bool = True,
    frame_stride: int = DEFAULT_FRAME_STRIDE,
) -> DetectionSummary:
    """Write ``detections.json``, ``object_counts.csv`` and, if ``draw``, ``pictures/``.

    They replace an earlier run's. If that run had the same model and settings, and was interrupted
    or met unreadable files, its results for unchanged files are reused.

    After an error, SIGINT or SIGTERM, ``detections.json`` has the detections so far, with
    ``info.complete`` false, and there is no ``object_counts.csv``.

    Args:
        frame_stride: Detect in the video frames whose index is a multiple of this.
    """
    if frame_stride < 1:
        raise InputError(f'The frame stride must be at least 1, not {frame_stride}.')
    drawings_directory = Path(output_directory, DRAWINGS_DIRECTORY).resolve()
    if draw and any(path.resolve().is_relative_to(drawings_directory) for path in input_paths):
        raise InputError(f'{drawings_directory} holds input files. Choose another --out.')
    with defer_termination() as termination, OutputDirectory(output_directory, 'detect') as output:
        job = _DetectionJob(detector, image_root, input_paths, output, draw, frame_stride)
        job.restore_records()
        job.reserve_outputs()
        is_complete = False
        try:
            is_complete = job.detect_remaining(termination)
        finally:
            summary = job.write_results(is_complete)
    return summary


@dataclass
class _InputFile:
    """An image or a video, and its results so far.

    Attributes:
        name: The path relative to the image root.
        drawing_name: An image's drawing, or the directory of a video's drawings.
        records: By frame index, which is None for an image.
        frame_count: A video's length, once it is known.
    """

    path: Path
    name: str
    drawing_name: str
    version: str
    records: dict[int | None, ImageRecord] = field(default_factory=dict)
    frame_count: int | None = None
    error: str | None = None

    def get_drawing_name(self, frame_index: int | None) -> str:
        name = f'{DRAWINGS_DIRECTORY}/{self.drawing_name}'
        return name if frame_index is None else format_frame_name(name, frame_index)


class _Task(NamedTuple):
    """An image or a frame to detect in."""

    file: _InputFile
    source: Path | np.ndarray
    frame_index: int | None = None
    time_seconds: float | None = None


class _DetectionJob:
    """The state of one :func:`detect_to_directory` call, in a locked ``output``."""

    def __init__(
        self,
        detector: Detector,
        image_root: Path,
        input_paths: Sequence[Path],
        output: OutputDirectory,
        draw: bool,
        frame_stride: int,
    ) -> None:
        self.detector, self.image_root, self.output = detector, image_root, output
        self.draw, self.frame_stride = draw, frame_stride
        self.files = _build_input_files(image_root, input_paths)
        self.images = [file for file in self.files.values() if not is_video(file.path)]
        self.videos = [file for file in self.files.values() if is_video(file.path)]
        settings = detector.compute_settings_hash(), str(image_root.resolve()), frame_stride
        self.journal = DetectionJournal(output.path, compute_hash(*settings))
        self.temporary_paths = _find_temporary_files(output.path)

    def restore_records(self) -> None:
        """Take the journal's records whose input is unchanged and whose drawing is intact."""
        for record in self.journal.read_records():
            file = self.files.get(record.file_name)
            if file is None or file.version != record.file_version:
                continue
            if isinstance(record, VideoRecord):
                file.frame_count = record.frame_count
            elif not self.draw or self._has_drawing(file, record):
                file.records[record.frame_index] = record
        if record_count := sum(len(file.records) for file in self.files.values()):
            print_log(f'Resuming: {record_count} images and frames are already done.', 'current')
        elif self.journal.stale_paths:
            print_log(
                f'Not resuming: the earlier run in {self.output.path} had another model, other '
                'settings or another input directory.',
                'current',
            )

    def reserve_outputs(self) -> None:
        """Refuse to overwrite the user's files, and keep the restored records' drawings."""
        names, restored_names = [DETECTIONS_FILE, OBJECT_COUNTS_FILE], set()
        if self.draw:
            names += [file.get_drawing_name(None) for file in self.images]
            names += [name for file in self.videos for name in self._list_frame_drawings(file)]
            restored_names = {f.get_drawing_name(i) for f in self.files.values() for i in f.records}
        # The first write deletes whatever remains in ``previous_files``.
        for name in restored_names:
            del self.output.previous_files[name]
        self.output.reserve_names(
            (name for name in names if name not in restored_names),
            (file.path for file in self.files.values()),
        )

    def detect_remaining(self, termination: threading.Event) -> bool:
        """Detect in all that has no record. Return False if ``termination`` ended it early."""
        pending: deque[tuple[_Task, Detections, Future[bytes]]] = deque()

        def commit_oldest() -> None:
            task, detections, drawing = pending.popleft()
            self._commit_result(task, detections, drawing.result())

        with ThreadPoolExecutor(min(count_usable_cores(), 4)) as drawing_pool:
            try:
                for task, detections in self._iter_results():
                    if detections.error:
                        task.file.error = detections.error
                    elif self.draw:
                        drawing = drawing_pool.submit(_encode_drawing, detections)
                        pending.append((task, detections, drawing))
                    else:
                        self._commit_result(task, detections, None)
                    while pending and (
                        pending[0][2].done() or len(pending) > _MAX_PENDING_DRAWINGS
                    ):
                        commit_oldest()
                    if termination.is_set():
                        return False
            finally:
                while pending:
                    commit_oldest()
        return True

    def write_results(self, is_complete: bool) -> DetectionSummary:
        """Write the records in input order, and delete the journal if no file is left to retry."""
        files = self.files.values()
        records = [record for file in files for _, record in sorted(file.records.items())]
        errors = [file.error for file in files if file.error]
        if records:
            content = self._encode_detections(records, is_complete)
            self.output.write_file(DETECTIONS_FILE, content, durable=True)
        # The table has no field that could mark it as incomplete.
        if records and is_complete:
            content = encode_object_counts(records, self.detector.classes)
            self.output.write_file(OBJECT_COUNTS_FILE, content, durable=True)
        for path in self.temporary_paths:
            path.unlink(missing_ok=True)
        if is_complete and not errors:
            self.journal.delete_file()
        image_count = sum(len(file.records) for file in self.images)
        return DetectionSummary(image_count, len(records) - image_count, errors)

    def _has_drawing(self, file: _InputFile, record: ImageRecord) -> bool:
        name = file.get_drawing_name(record.frame_index)
        with suppress(OSError):
            fingerprint = os.path.getsize(self.output.path / name), record.drawing_digest
            return self.output.previous_files.get(name) == fingerprint
        return False

    def _list_frame_drawings(self, video: _InputFile) -> set[str]:
        """Return the first frame's drawing name, and those of other frames that exist already.

        The length of a video is unknown until it is decoded, and only these names can conflict.
        """
        directory = self.output.path / video.get_drawing_name(None)
        indices = [int(path.stem) for path in directory.glob('*.jpg') if path.stem.isdecimal()]
        return {video.get_drawing_name(i) for i in (0, *indices) if i % self.frame_stride == 0}

    def _iter_results(self) -> Iterator[tuple[_Task, Detections]]:
        image_tasks = [_Task(file, file.path) for file in self.images if not file.records]
        yield from show_progress(self._run_tasks(image_tasks), 'Detecting', len(image_tasks))
        frame_tasks = (task for video in self.videos for task in self._iter_frame_tasks(video))
        yield from show_progress(self._run_tasks(frame_tasks), 'Detecting in video frames')

    def _iter_frame_tasks(self, video: _InputFile) -> Iterator[_Task]:
        if video.frame_count is not None and all(
            index in video.records for index in range(0, video.frame_count, self.frame_stride)
        ):
            return
        try:
            for index, time_seconds, read_pixels in read_frames(video.path):
                if index % self.frame_stride == 0 and index not in video.records:
                    yield _Task(video, read_pixels(), index, time_seconds)
        except InputError as error:
            video.error = str(error)
        else:
            self.journal.append_record(VideoRecord(video.name, video.version, index + 1))

    def _run_tasks(self, tasks: Iterable[_Task]) -> Iterator[tuple[_Task, Detections]]:
        # itertools.tee would keep dozens of finished frames in memory.
        started_tasks: deque[_Task] = deque()

        def iter_sources() -> Iterator[Path | np.ndarray]:
            for task in tasks:
                started_tasks.append(task)
                yield task.source

        for detections in self.detector.stream(iter_sources()):
            yield started_tasks.popleft(), detections

    def _commit_result(self, task: _Task, detections: Detections, drawing: bytes | None) -> None:
        """Write the drawing and then the record, so that a record implies its drawing."""
        record = ImageRecord(
            task.file.name,
            task.file.version,
            task.frame_index,
            task.time_seconds,
            list(map(int, detections.shape)),
            detections.boxes.tolist(),
            detections.labels.tolist(),
            detections.scores.tolist(),
        )
        if drawing is not None:
            self.output.write_file(task.file.get_drawing_name(task.frame_index), drawing)
            record.drawing_digest = hashlib.sha256(drawing).hexdigest()
        task.file.records[task.frame_index] = record
        self.journal.append_record(record)

    def _encode_detections(self, records: Sequence[ImageRecord], is_complete: bool) -> bytes:
        coco = CocoFile(self.detector.classes)
        coco.info['image_root'] = get_relative_path(self.image_root, self.output.path)
        if self.detector.bit_depth is not None:
            coco.info['bit_depth'] = self.detector.bit_depth
        coco.info.update(complete=is_complete, input_image_count=len(self.images))
        if self.videos:
            coco.info.update(input_video_count=len(self.videos), frame_stride=self.frame_stride)
        for x in records:
            coco.add(x.file_name, x.shape, x.boxes, np.array(x.labels), x.scores)
            if x.frame_index is not None:
                coco.images[-1].update(frame_index=x.frame_index, time_seconds=x.time_seconds)
        fields = ('info', 'images', 'categories', 'annotations')
        return json.dumps({name: getattr(coco, name) for name in fields}).encode()


def _find_media(directory: Path) -> Iterator[Path]:
    return (x for x in walk_files(directory) if x.suffix.lower() in IMAGE_SUFFIXES or is_video(x))


def _build_input_files(image_root: Path, paths: Sequence[Path]) -> dict[str, _InputFile]:
    """Return the files by name, in the order of ``paths``."""
    named_paths = {path.relative_to(image_root).as_posix(): path for path in paths}
    image_names = [name for name, path in named_paths.items() if not is_video(path)]
    video_names = [name for name, path in named_paths.items() if is_video(path)]
    drawing_names = dict(zip(image_names, assign_drawing_names(image_names)))
    drawing_names.update(zip(video_names, assign_output_names(video_names, '')))
    return {
        name: _InputFile(path, name, drawing_names[name], get_file_version(path))
        for name, path in named_paths.items()
    }


def _find_temporary_files(output_directory: Path) -> list[Path]:
    """Return the files of atomic writes that a kill interrupted."""
    pattern = f'.{"[0-9a-f]" * 32}{PARTIAL_SUFFIX}'
    drawings_directory = output_directory / DRAWINGS_DIRECTORY
    return [*output_directory.glob(pattern), *drawings_directory.rglob(pattern)]


def _encode_drawing(detections: Detections) -> bytes:
    return encode_jpeg(detections.draw())
