"""Readers of label formats. Each returns a :class:`Catalog`."""

from .catalog import Catalog, Record
from .coco import read_coco
from .directory import read_directory
from .selection import LAYOUTS
from .voc import VOC_CLASSES, read_voc

__all__ = ['LAYOUTS', 'VOC_CLASSES', 'Catalog', 'Record', 'read_coco', 'read_directory', 'read_voc']
