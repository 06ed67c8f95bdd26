"""Applying a job's bit depth, which is known only after its datasets are built and checked."""

from typing import Any

from ..datasets.pipeline import set_bit_depth
from ..datasets.wrappers import rebuild_pipelines


def apply_bit_depth(dataset: Any, dataset_cfg: dict[str, Any], bit_depth: int | None) -> None:
    """Set ``bit_depth``, unless None, in ``dataset_cfg`` and in the ``dataset`` built from it."""
    if bit_depth is not None:
        set_bit_depth(dataset_cfg, bit_depth)
        rebuild_pipelines(dataset, dataset_cfg)


def describe_bit_depth(bit_depth: int) -> str:
    """Return the log line for a job's ``bit_depth``."""
    return (
        f'16-bit images that declare no range are read as {bit_depth}-bit data, '
        f'with {2**bit_depth - 1} as white'
    )
