"""Converting ``localizations.json`` or ``detections.json`` for labelling tools and detectors."""

import logging
import os
from pathlib import Path

from mmengine.logging import print_log

from ..utils.errors import InputError
from ..utils.files import PathLike
from ..utils.images import find_images
from ..utils.output_directory import OutputDirectory
from ..utils.parallel import show_progress, thread_map
from .exporters import plan_coco_export, plan_voc_export, plan_yolo_export, read_predictions

FORMATS = ('coco', 'voc', 'yolo')


def export(
    source: PathLike,
    out: PathLike,
    format: str,
    score_thr: float = 0.0,
    overwrite: bool = False,
    image_root: PathLike | None = None,
) -> int:
    """Write a COCO file's boxes for a labelling tool or another detector, and count them.

    Args:
        source: ``localizations.json`` or ``detections.json``.
        out: The output directory. Per-image files follow the images' own subdirectories.
        format: ``'coco'`` (``annotations.json``), ``'voc'`` (an XML file per image) or
            ``'yolo'`` (a dataset for Ultralytics, with copies of the images and frames).
        score_thr: Boxes that score less are omitted.
        overwrite: Replace an earlier export in this format, including any corrections to it.
            Other files are never replaced.
        image_root: The directory to which ``source``'s file names are relative. The default is
            the one that ``source`` records.
    """
    if format not in FORMATS:
        raise InputError(f'The format must be one of {FORMATS}, not {format!r}.')
    if not 0 <= score_thr <= 1:
        raise InputError(f'The score threshold must be from 0 to 1, not {score_thr}.')
    predictions, out = read_predictions(Path(source), score_thr, image_root), Path(out)
    info, images = predictions.content['info'], predictions.images
    if info.get('complete') is False:
        image_count = sum(image.frame_index is None for image in images)
        print_log(
            f'{source} is incomplete: its run was interrupted after {image_count} of '
            f'{info.get("input_image_count")} images and {len(images) - image_count} video frames.',
            'current',
            logging.WARNING,
        )
    if format == 'coco':
        plan = plan_coco_export(predictions, out)
    else:
        plan = plan_voc_export(predictions) if format == 'voc' else plan_yolo_export(predictions)
    root = predictions.image_root
    input_paths = [source, *(root / image.file_name for image in images if root)]

    is_standalone = not any(find_images(out))
    with OutputDirectory(out, f'export --format {format}', True, is_standalone) as output:
        earlier_names = [x for x in plan if x in output.previous_files and os.path.lexists(out / x)]
        if earlier_names and not overwrite:
            raise InputError(
                f'{out / earlier_names[0]} is from an earlier export, and may hold corrections. '
                'Choose another --out, or replace the export with --overwrite.'
            )
        output.reserve_names(
            plan, input_paths, keep_previous=not overwrite, replace_modified=overwrite
        )

        def render_file(name: str) -> bytes:
            content = plan[name]
            return content() if callable(content) else content.encode(errors='backslashreplace')

        # The plan's order is kept, so that an interrupted YOLO export has no data.yaml.
        contents = show_progress(thread_map(render_file, plan), 'Exporting', len(plan))
        for content, name in zip(contents, plan):
            output.write_file(name, content)
    return len(predictions.content['annotations'])
