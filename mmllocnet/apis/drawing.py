"""Drawing boxes and heatmaps on images."""

import colorsys
import io
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from ..utils.images import UprightImage
from ..utils.output_names import assign_output_names
from .fonts import load_font, resolve_caption


def downscale_image(image: UprightImage, long_side: int) -> UprightImage:
    """Return ``image`` with no side over ``long_side``."""
    scale = min(long_side / max(image.pixels.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in image.pixels.shape[:2])
    return image._replace(
        pixels=cv2.resize(image.pixels, (width, height), interpolation=cv2.INTER_AREA)
    )


def with_heatmap(image: UprightImage, heatmap: np.ndarray) -> UprightImage:
    """Return ``image`` in grey under an ``(h, w)`` ``heatmap`` in [0, 1] that spans it."""
    heatmap = cv2.resize(heatmap, image.pixels.shape[1::-1])
    colors = cv2.applyColorMap((heatmap * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    grey = image.pixels.mean(2, keepdims=True)
    return image._replace(pixels=(0.4 * grey + 0.6 * colors).astype(np.uint8))


def draw_boxes(
    image: UprightImage, boxes: Any, labels: Any, scores: Any, classes: Sequence[str]
) -> Image.Image:
    """Return ``image`` with ``(N, 4)`` ``boxes`` in original pixels, best first, and captions."""
    canvas = Image.fromarray(cv2.cvtColor(image.pixels, cv2.COLOR_BGR2RGB))
    draw, unit = ImageDraw.Draw(canvas), max((canvas.width * canvas.height) ** 0.5 / 400, 0.9)
    scale = np.tile([canvas.width / image.shape[1], canvas.height / image.shape[0]], 2)
    instances = list(zip(np.asarray(boxes) * scale, labels.tolist(), scores))
    for box, label, score in reversed(instances):
        draw.rectangle(box.tolist(), outline=_get_color(label), width=round(2 * unit))
        caption, font_path = resolve_caption(classes[label], fallback=f'class {label + 1}')
        text, font = f' {caption} {score:.2f} ', load_font(font_path, round(12 * unit))
        width, height = font.getlength(text), 1.25 * font.size
        x, y = max(min(box[0], canvas.width - width), 0), max(box[1] - height, 0)
        draw.rectangle((x, y, x + width, y + height), fill=_get_color(label))
        # Fonts differ in ascent, so the text is positioned by its baseline.
        draw.text((x, y + font.size), text, fill='black', font=font, anchor='ls')
    return canvas


def assign_drawing_names(image_names: Sequence[str]) -> list[str]:
    """Return a distinct JPEG name for each image's drawing: ``a.jpg`` and ``a.png.jpg``."""
    return assign_output_names([name.removesuffix('.jpg') for name in image_names], '.jpg')


def encode_jpeg(image: Image.Image) -> bytes:
    """Return ``image`` as the content of a JPEG file."""
    buffer = io.BytesIO()
    image.save(buffer, 'JPEG', quality=90)
    return buffer.getvalue()


def _get_color(label: int) -> tuple[int, ...]:
    # Steps of the golden angle keep consecutive labels far apart in hue.
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb((0.3 + 0.618 * label) % 1, 0.7, 1))
