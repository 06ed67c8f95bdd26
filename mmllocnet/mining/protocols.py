"""What a miner's ``fit`` is given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ..ops import ImageMaps, ScoredRegions

T = TypeVar('T')


class ImageSample(Protocol):
    """Some training images, which are read anew in each pass so that memory stays flat."""

    classes: Sequence[str]

    def __len__(self) -> int: ...

    def sample(self, images_per_class: int) -> 'ImageSample':
        """A subset."""

    def map(self, function: Callable[[ScoredRegions, Sequence[int]], T]) -> Iterable[T]:
        """``function`` of each image's scored regions and tags, in order."""

    def map_images(
        self, function: Callable[[ImageMaps, Sequence[int]], T], title: str = ...
    ) -> Iterable[T]:
        """Likewise without the scores, which saves running the heads."""

    def map_features(self, function: Callable[[Sequence[Tensor], Sequence[int]], T]) -> Iterable[T]:
        """Likewise of the backbone's maps alone."""
