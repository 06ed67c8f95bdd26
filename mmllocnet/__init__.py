"""ML-LocNet for MMDetection. Importing the package registers its classes with mmdet."""

from . import compat
from .version import __version__

with compat.pause_garbage_collector(), compat.suppress_stack_warnings():
    compat.prepare_stack()
    from . import datasets, engine, evaluation, mining, models, proposals  # noqa: F401
    from .apis import Detections, Detector, evaluate, export, load_config, train
    from .utils.errors import InputError

__all__ = [
    'Detections',
    'Detector',
    'InputError',
    '__version__',
    'evaluate',
    'export',
    'load_config',
    'train',
]
