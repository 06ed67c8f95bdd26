"""The PASCAL VOC export: an XML file for each image."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from xml.etree import ElementTree

from ...utils.output_names import assign_output_names
from .predictions import GENERATOR_NAME, ExportPlan, ImagePredictions, Predictions

# XML 1.0 cannot represent these, even escaped.
_INVALID_XML_CHARACTERS = re.compile(r'[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]')


def plan_voc_export(predictions: Predictions) -> ExportPlan:
    """Return the XML files, in the same subdirectories as their images."""
    names = assign_output_names([image.stem for image in predictions.images], '.xml')
    documents = (_format_annotation(image, predictions.classes) for image in predictions.images)
    return dict(zip(names, documents))


def _format_annotation(image: ImagePredictions, classes: Sequence[str]) -> str:
    path, root = PurePosixPath(image.image_name), ElementTree.Element('annotation')
    _add_fields(root, folder=path.parent.name, filename=path.name)
    _add_fields(ElementTree.SubElement(root, 'source'), annotation=GENERATOR_NAME)
    size = ElementTree.SubElement(root, 'size')
    _add_fields(size, width=image.width, height=image.height, depth=3)
    for (x1, y1, x2, y2), label in zip(image.boxes, image.labels):
        # VOC's pixel indices start at 1, and the maximum is inclusive.
        xmin, ymin = min(round(x1) + 1, image.width), min(round(y1) + 1, image.height)
        xmax, ymax = max(round(x2), xmin), max(round(y2), ymin)
        instance = ElementTree.SubElement(root, 'object')
        _add_fields(instance, name=classes[label], pose='Unspecified', truncated=0, difficult=0)
        box = ElementTree.SubElement(instance, 'bndbox')
        _add_fields(box, xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding='unicode') + '\n'


def _add_fields(parent: ElementTree.Element, **fields: object) -> None:
    for tag, value in fields.items():
        ElementTree.SubElement(parent, tag).text = _INVALID_XML_CHARACTERS.sub('\ufffd', str(value))
