"""The video loader: a file to upright 8-bit BGR frames."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import InputError
from .files import PathLike

VIDEO_SUFFIXES = {
    *('.mp4', '.m4v', '.mov', '.3gp', '.mkv', '.webm', '.avi', '.wmv', '.asf', '.flv'),
    *('.mpg', '.mpeg', '.mts', '.m2ts', '.ts'),
}
# FFmpeg selects a demuxer by content, and those for playlists would open other files or URLs.
_CONTAINER_OPTIONS = dict(format_whitelist='mov,matroska,avi,asf,flv,mpeg,mpegvideo,mpegts')


class VideoFrame(NamedTuple):
    """A decoded frame.

    Attributes:
        frame_index: Its position among the decoded frames, from 0.
        time_seconds: Its presentation time after the first frame's, or None if it has none.
        read_pixels: Returns it as upright ``(H, W, 3)`` uint8 BGR.
    """

    frame_index: int
    time_seconds: float | None
    read_pixels: Callable[[], np.ndarray]


def is_video(path: Path) -> bool:
    """Whether ``path`` has a video's suffix."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def format_frame_name(video_name: str, frame_index: int) -> str:
    """Return the relative path of a frame's image, such as ``clip.mp4/000030.jpg``."""
    return f'{video_name}/{frame_index:06d}.jpg'


def read_frames(path: PathLike) -> Iterator[VideoFrame]:
    """Yield every frame in presentation order. It never seeks, since seeking is inexact.

    Raises:
        InputError: The file is missing or unsupported. If it is corrupt, the frames that can be
            decoded are yielded first.
    """
    # Imported here, so that jobs without videos do not load a second FFmpeg beside OpenCV's.
    import av

    frame_indices, start_time, is_corrupt = itertools.count(), None, False
    try:
        with _open_container(av, path) as container:
            stream = container.streams.best('video')
            if stream is None or stream.codec_context is None:
                raise InputError(f'{path}: has no video stream with a supported codec')
            for packet in container.demux(stream):
                is_corrupt |= packet.is_corrupt
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames, is_corrupt = [], True
                for frame in frames:
                    start_time = frame.time if start_time is None else start_time
                    time_seconds = None if frame.time is None else round(frame.time - start_time, 3)
                    read_pixels = partial(_convert_frame, frame)
                    yield VideoFrame(next(frame_indices), time_seconds, read_pixels)
    except av.FFmpegError as error:
        raise InputError(f'{path}: cannot be read as a video: {error.strerror}') from None
    frame_count = next(frame_indices)
    if is_corrupt or not frame_count:
        raise InputError(f'{path}: truncated or corrupt video: {frame_count} frames were decoded')


class FrameReader:
    """Gives threads the frames at ``frame_indices``, each once, from one pass over a video.

    A frame that is decoded before it is requested stays in memory until then.
    """

    def __init__(self, path: PathLike, frame_indices: Collection[int]) -> None:
        self.path, self._unread_indices = path, set(frame_indices)
        self._frames = read_frames(path)
        self._decoded_frames: dict[int, VideoFrame] = {}
        self._lock = threading.Lock()

    def read_pixels(self, frame_index: int) -> np.ndarray:
        """Return a frame as upright ``(H, W, 3)`` uint8 BGR."""
        with self._lock:
            while frame_index not in self._decoded_frames:
                if (frame := next(self._frames, None)) is None:
                    raise InputError(f'{self.path}: frame {frame_index} cannot be decoded')
                if frame.frame_index in self._unread_indices:
                    self._decoded_frames[frame.frame_index] = frame
            self._unread_indices.remove(frame_index)
            if not self._unread_indices:
                # Dropping the generator closes the file.
                self._frames = iter(())
            return self._decoded_frames.pop(frame_index).read_pixels()


def _open_container(av: Any, path: PathLike) -> Any:
    # FFmpeg would parse a relative path with a colon as a URL.
    open_file = partial(av.open, os.path.abspath(path), container_options=_CONTAINER_OPTIONS)
    try:
        return open_file()
    except UnicodeDecodeError:
        # PyAV 17 decodes metadata strictly by default. PyAV 19 does not, and lacks the parameter.
        return open_file(metadata_errors='replace')


def _convert_frame(frame: Any) -> np.ndarray:
    pixels = frame.to_ndarray(format='bgr24')
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
