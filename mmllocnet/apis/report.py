"""The report, by which a user without ground-truth boxes judges a run. It needs only files."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import safetensors.numpy
from PIL import Image

from ..engine.output_hook import HEATMAPS_FILE
from ..utils.coco import LOCALIZATIONS_FILE
from ..utils.errors import InputError
from ..utils.files import PathLike, read_json, read_text, write_text
from ..utils.images import UprightImage, read_image, validate_bit_depth
from ..utils.parallel import show_progress, thread_map
from .drawing import downscale_image, draw_boxes, with_heatmap

REPORT_FILE = 'report.html'
METRICS_FILE = 'metrics.json'
# In the metrics: the evaluator's results, if training has seen the evaluated images.
TRAIN_DETECTION_KEY = 'train_detection'

THUMBNAIL_SIDE = 280
# A class has up to this many most confident examples, and as many least confident ones.
MAX_EXAMPLES_PER_GROUP = 4
MAX_EXAMPLES = 320


class _Example(NamedTuple):
    """One class in one image: its top score, and the COCO records."""

    score: float
    image: dict[str, Any]
    annotations: list[dict[str, Any]]


def is_report(path: Path) -> bool:
    """Whether :func:`write_report` wrote the file."""
    return '<title>ML-LocNet report</title>' in read_text(path)


def write_report(work_dir: PathLike, data_root: PathLike | None = None) -> Path:
    """Write ``report.html``, one self-contained page about a finished run, and return its path.

    Args:
        work_dir: Holds ``metrics.json``, ``localizations.json`` and, optionally,
            ``heatmaps.safetensors``.
        data_root: The training images' root, if it is not the one in ``localizations.json``.
    """
    work_dir = Path(work_dir)
    path = work_dir / REPORT_FILE
    if path.exists() and not is_report(path):
        raise InputError(f'{path} is not a report of mmllocnet, so it is not replaced. Move it.')
    metrics, coco = read_json(work_dir / METRICS_FILE), read_json(work_dir / LOCALIZATIONS_FILE)
    try:
        image_roots = [] if data_root is None else [Path(data_root).expanduser()]
        if 'image_root' in coco['info']:
            image_roots.append(work_dir / coco['info']['image_root'])
        bit_depth = validate_bit_depth(coco['info'].get('bit_depth'))
        detection_metrics = metrics['test'] or metrics.get(TRAIN_DETECTION_KEY, {})
        sections = _build_sections(coco, metrics['train'], detection_metrics)
        stages, heatmaps = dict(metrics['stages']), _read_heatmaps(work_dir / HEATMAPS_FILE)
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(
            f'{work_dir}: {METRICS_FILE}, {LOCALIZATIONS_FILE} or {HEATMAPS_FILE} is not as '
            f'training writes it ({type(error).__name__}: {error})'
        ) from None
    _draw_examples(sections, image_roots, heatmaps, bit_depth)

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, '.'), autoescape=True)
    page = environment.get_template('report.html').render(
        image_count=len(coco['images']),
        sections=sections,
        stages=stages,
        summary={key.split('/')[-1]: x for key, x in detection_metrics.items() if '.' not in key},
        is_held_out=bool(metrics['test']),
        has_heatmaps=bool(heatmaps),
    )
    write_text(path, page)
    return path


def _read_heatmaps(path: Path) -> dict[tuple[int, int], np.ndarray]:
    """``(h, w)`` uint8 heatmaps that span their images, by image id and category id."""
    if not path.exists():
        return {}
    arrays = safetensors.numpy.load_file(path)
    keys = zip(arrays['image_ids'].tolist(), arrays['category_ids'].tolist())
    return dict(zip(keys, arrays['heatmaps']))


def _build_sections(
    coco: dict[str, Any], corloc: dict[str, float], detection_metrics: dict[str, float]
) -> list[dict[str, Any]]:
    """For each class, its row of the table and its ``most`` and ``least`` confident examples."""
    images = {image['id']: image for image in coco['images']}
    annotations: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    # Best first, so that each class's images and each image's boxes are too.
    for annotation in sorted(coco['annotations'], key=lambda x: -x['score']):
        annotations[annotation['category_id']][annotation['image_id']].append(annotation)
    group_size = min(max(MAX_EXAMPLES // (2 * len(annotations) or 1), 1), MAX_EXAMPLES_PER_GROUP)

    sections = []
    for label, category in enumerate(coco['categories']):
        name = category['name']
        examples = [
            _Example(boxes[0]['score'], images[image_id], boxes)
            for image_id, boxes in annotations[category['id']].items()
        ]
        most_confident = examples[: min(group_size, (len(examples) + 1) // 2)]
        sections.append(
            dict(
                label=label,
                name=name,
                image_count=len(examples),
                median=examples[len(examples) // 2].score if examples else None,
                corloc=corloc.get(name),
                ap=detection_metrics.get(f'voc/AP.{name}'),
                most=most_confident,
                least=examples[len(most_confident) :][::-1][:group_size],
            )
        )
    # Past MAX_EXAMPLES, only the classes with the lowest and the highest medians keep examples.
    ranked = sorted((x for x in sections if x['most']), key=lambda x: x['median'])
    for section in ranked[MAX_EXAMPLES // 4 : -(MAX_EXAMPLES // 4)]:
        section.update(most=[], least=[])
    return sections


def _draw_examples(
    sections: list[dict[str, Any]],
    image_roots: Sequence[Path],
    heatmaps: dict[tuple[int, int], np.ndarray],
    bit_depth: int | None,
) -> None:
    """Replace each example in ``sections`` by a dict of its caption and its thumbnails."""
    classes = [section['name'] for section in sections]

    def draw_example(label: int, example: _Example) -> dict[str, Any]:
        file_name = example.image['file_name']
        figure = dict(file_name=file_name, score=example.score, thumbnails=[])
        paths = [root / file_name for root in image_roots if (root / file_name).is_file()]
        if paths:
            heatmap = heatmaps.get((example.image['id'], example.annotations[0]['category_id']))
            image = read_image(paths[0], THUMBNAIL_SIDE**2, bit_depth)
            figure['thumbnails'] = _draw_thumbnails(image, example, label, classes, heatmap)
        return figure

    def draw_section(section: dict[str, Any]) -> list[dict[str, Any]]:
        for group in ('most', 'least'):
            section[group] = [draw_example(section['label'], x) for x in section[group]]
        return [*section['most'], *section['least']]

    illustrated = [section for section in sections if section['most']]
    drawn = show_progress(thread_map(draw_section, illustrated), 'Report', len(illustrated))
    figures = [figure for section_figures in drawn for figure in section_figures]
    if figures and not any(figure['thumbnails'] for figure in figures):
        raise InputError(
            f'The training images, such as {figures[0]["file_name"]}, were not found. Give their '
            'root with --data-root.'
        )


def _draw_thumbnails(
    image: UprightImage,
    example: _Example,
    label: int,
    classes: Sequence[str],
    heatmap: np.ndarray | None,
) -> list[str]:
    """Data URIs of the image with its boxes and, if there is one, with its ``heatmap``."""
    image = downscale_image(image, THUMBNAIL_SIDE)
    # The boxes are in the recorded size, which a resized copy of the dataset does not have.
    image = image._replace(shape=(example.image['height'], example.image['width']))
    boxes = np.array([x['bbox'] for x in example.annotations], float)
    boxes[:, 2:] += boxes[:, :2]
    labels, scores = np.full(len(boxes), label), np.array([x['score'] for x in example.annotations])
    thumbnails = [draw_boxes(image, boxes, labels, scores, classes)]
    if heatmap is not None:
        overlay = with_heatmap(image, heatmap.astype(np.float32) / 255)
        thumbnails.append(draw_boxes(overlay, boxes[:0], labels[:0], scores[:0], classes))
    return [_encode_data_uri(thumbnail) for thumbnail in thumbnails]


def _encode_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, 'JPEG', quality=80)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'
