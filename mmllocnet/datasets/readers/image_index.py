"""The files of a data root, and the image that a name in a label file refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ...utils.errors import InputError
from ...utils.images import IMAGE_SUFFIXES
from .catalog import casefold_name
from .splits import Split, find_split_word, parse_split_name

# Label Studio puts a hash before the name of each file that it stores.
_HASH_PREFIX = re.compile(r'[0-9a-f]{8}(-|__)')
_SERVER_PATH = re.compile(r'[a-z][a-z0-9]+://|(.*/)?(data|media)/(upload|local-files)/')
_EXTERNAL_PATH = re.compile(r'/|[a-zA-Z]:/|\.\./|data/')
_TOKEN = re.compile(r'[^\s,;|"\'<>/\\]+')


class ImageIndex:
    """The images among ``files``, by any ending of their paths, with or without the suffix."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root, self.images = root, list[Path]()
        self._other_files: dict[str, list[Path]] = defaultdict(list)
        self._by_ending: dict[str, list[Path]] = defaultdict(list)
        self._by_full_path: dict[str, Path] = {}
        self._root_length = len(root.parts)
        for path in files:
            if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
                self._other_files[suffix].append(path)
                continue
            self.images.append(path)
            self._by_full_path[str(path)] = path
            *directories, name = map(casefold_name, self.get_parts(path))
            for start in range(len(directories) + 1):
                for last in (name, casefold_name(path.stem)):
                    self._by_ending['/'.join([*directories[start:], last])].append(path)

    def __contains__(self, path: Path) -> bool:
        return str(path) in self._by_full_path

    @cached_property
    def directories(self) -> dict[Path, list[Path]]:
        """The images directly in each directory that has any."""
        directories = defaultdict(list)
        for image in self.images:
            directories[image.parent].append(image)
        return dict(directories)

    def get_files(self, *suffixes: str) -> list[Path]:
        """Return the files that are not images and have one of these lower-case ``suffixes``."""
        return [path for suffix in suffixes for path in self._other_files.get(suffix, ())]

    def get_parts(self, path: Path) -> tuple[str, ...]:
        """Return the components of ``path`` below the root, or its name if it is outside."""
        parts = path.parts
        is_inside = parts[: self._root_length] == self.root.parts
        return parts[self._root_length :] if is_inside else parts[-1:]

    def format_path(self, path: Path) -> str:
        """Return ``path`` relative to the root, for messages."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    def get_file_split(self, label_file: Path) -> Split | None:
        """Return the split that a label file's name mentions, or else its nearest directory's."""
        return next(filter(None, map(find_split_word, reversed(self.get_parts(label_file)))), None)

    def get_image_split(self, image: Path) -> Split | None:
        """Return the split that the directories of ``image`` denote."""
        return max(filter(None, map(self.parse_split, self.get_parts(image)[:-1])), default=None)

    def get_split_directories(self, split: Split | None) -> list[Path]:
        """Return the directories, such as ``val`` and ``val/images``, of one split's images."""
        return self._split_directories.get(split, [])

    @cached_property
    def _split_directories(self) -> dict[Split | None, list[Path]]:
        directories: dict[Split | None, dict[Path, None]] = defaultdict(dict)
        for directory in self.directories:
            for depth, name in enumerate(parts := self.get_parts(directory), 1):
                if split := self.parse_split(name):
                    ancestor = self.root.joinpath(*parts[:depth])
                    directories[split] |= dict.fromkeys((ancestor, ancestor / 'images'))
        return {split: list(filter(Path.is_dir, paths)) for split, paths in directories.items()}

    def parse_split(self, directory_name: str) -> Split | None:
        """Return the split that a directory's name denotes. "valid" beside "invalid" is a class."""
        if self._has_invalid_class and casefold_name(directory_name) == 'valid':
            return None
        return parse_split_name(directory_name)

    @cached_property
    def _has_invalid_class(self) -> bool:
        names = {name for directory in self.directories for name in self.get_parts(directory)}
        return 'invalid' in map(casefold_name, names)

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether ``text`` contains the file name of an image."""
        names = (t for t in _TOKEN.findall(text) if t[t.rfind('.') :].lower() in IMAGE_SUFFIXES)
        return any(map(self.has_image, names))

    def find_images(self, name: str, near: Iterable[Path] = ()) -> list[Path]:
        """Return the indexed images that ``name`` may refer to. See :meth:`locate`."""
        return [path for path in self._find_matches(name, (*near, self.root)) if path in self]

    def has_image(self, name: str, near: Iterable[Path] = ()) -> bool:
        """Return whether ``name`` refers to at least one indexed image."""
        return bool(self.find_images(name, near))

    def locate(self, name: str, near: Iterable[Path] = ()) -> Path:
        """Return the image that ``name`` refers to, or its expected path if there is none.

        Args:
            name: A path with either separator and in any letter case, or a URL.
            near: Directories that ``name`` may be relative to, tried before the root.

        Raises:
            InputError: Several images match.
        """
        matches = self._find_matches(name, (*near, self.root))
        if len(matches) > 1:
            choices = ' or '.join(map(self.format_path, matches[:3]))
            raise InputError(f'"{name}" could be {choices}: give its directory and suffix')
        return matches[0] if matches else self.root / name.strip().replace('\\', '/')

    def _find_matches(self, name: str, directories: Sequence[Path]) -> list[Path]:
        name = name.strip().replace('\\', '/')
        for directory in directories:
            path = os.path.normpath(os.path.join(directory, name))
            if path in self._by_full_path:
                return [self._by_full_path[path]]
            # The walk omits hidden files, unknown suffixes and whatever is outside the root.
            if os.path.isfile(path):
                return [Path(path)]
        is_server_path = bool(_SERVER_PATH.match(name))
        if is_server_path:
            name = re.sub(r'\?.*', '', name.replace('?d=', ''))
        for spelling in dict.fromkeys((name, unquote(name).replace('\\', '/'))):
            if matches := self._match_ending(spelling, directories, is_server_path):
                return matches
        return []

    def _match_ending(
        self, name: str, directories: Sequence[Path], is_server_path: bool
    ) -> list[Path]:
        parts = [casefold_name(part) for part in name.split('/') if part not in ('', '.')]
        if not parts:
            return []
        if matches := self._by_ending.get('/'.join(parts)):
            return _filter_by_base(matches, len(parts), directories) or matches
        hash_prefix = _HASH_PREFIX.match(parts[-1])
        is_uploaded = is_server_path or hash_prefix is not None
        is_external = _EXTERNAL_PATH.match(name) or parts[0] == casefold_name(self.root.name)
        if not (is_uploaded or is_external):
            return []
        # The path is from another computer or from above the root, so only its end is ours. A
        # match in another directory could be a different image with the same name, unless the
        # directories are a server's or all images are in one.
        for start in range(1, len(parts)):
            matches = self._by_ending.get('/'.join(parts[start:]), [])
            if based_matches := _filter_by_base(matches, len(parts) - start, directories):
                return based_matches
            if matches and (is_uploaded or start < len(parts) - 1 or len(self.directories) == 1):
                return matches
        if not is_uploaded:
            return []
        original_name = parts[-1][hash_prefix.end() if hash_prefix else 0 :]
        return self._by_ending.get(original_name) or self._by_upload_name.get(original_name, [])

    @cached_property
    def _by_upload_name(self) -> dict[str, list[Path]]:
        """The images by the name that Django gives an upload: "my cat (1)" becomes "my_cat_1"."""
        images = defaultdict(list)
        for image in self.images:
            for name in (image.name, image.stem):
                images[re.sub(r'[^-\w.]', '', casefold_name(name).replace(' ', '_'))].append(image)
        return images


def _filter_by_base(images: list[Path], depth: int, directories: Sequence[Path]) -> list[Path]:
    """Return the ``images`` that are ``depth`` levels below the first directory that has any."""
    for directory in directories:
        if matches := [image for image in images if image.parts[:-depth] == directory.parts]:
            return matches
    return []
