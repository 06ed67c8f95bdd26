"""Synthetic scenes for the demo: cut-outs pasted on textures.

All come from the public-domain and CC0 images that scikit-image ships.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ..utils.coco import CocoFile

# For each class: scikit-image's name for its image, and the box whose oval is cut out.
CUT_OUTS = {
    'astronaut': ('astronaut', (140, 10, 310, 210)),
    'cat': ('chelsea', (70, 0, 400, 300)),
    'coffee': ('coffee', (75, 15, 485, 390)),
}
TEXTURES = ('brick', 'grass', 'gravel')
WIDTH, HEIGHT = 480, 360


def make_scenes(root: Path, split: str, count: int, seed: int) -> None:
    """Write ``count`` scenes of up to two objects to ``root/split``, with ``root/split.json``."""
    from skimage import data

    cut_outs = [Image.fromarray(getattr(data, name)()).crop(box) for name, box in CUT_OUTS.values()]
    textures = [Image.fromarray(getattr(data, name)()) for name in TEXTURES]
    rng, coco = np.random.default_rng(seed), CocoFile(list(CUT_OUTS), is_ground_truth=True)
    (root / split).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        scene = _make_background(textures[rng.integers(len(textures))], rng)
        labels = rng.integers(len(cut_outs), size=rng.choice(3, p=[0.1, 0.5, 0.4]))
        # Each object has a column to itself, so that none hides another.
        edges = np.linspace(0, WIDTH, len(labels) + 1).astype(int)
        boxes = [
            _paste_cut_out(scene, cut_outs[x], edges[i], edges[i + 1], rng)
            for i, x in enumerate(labels)
        ]
        name = f'{split}/{index:03d}.jpg'
        scene.save(root / name, quality=90)
        coco.add(name, (HEIGHT, WIDTH), boxes, labels)
    coco.write(root / f'{split}.json')


def _make_background(texture: Image.Image, rng: np.random.Generator) -> Image.Image:
    width = rng.uniform(0.5, 1) * texture.width
    x, y = rng.uniform(0, texture.width - width, 2)
    patch = texture.resize((WIDTH, HEIGHT), box=(x, y, x + width, y + width * HEIGHT / WIDTH))
    dark, light = rng.integers(0, 70, 3).tolist(), rng.integers(150, 256, 3).tolist()
    return ImageOps.colorize(patch, tuple(dark), tuple(light))


def _paste_cut_out(
    scene: Image.Image, cut_out: Image.Image, left: int, right: int, rng: np.random.Generator
) -> tuple[int, ...]:
    scale = rng.uniform(100, 220) / max(cut_out.size)
    width, height = round(cut_out.width * scale), round(cut_out.height * scale)
    patch = cut_out.resize((width, height)).rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    mask = Image.new('L', patch.size)
    ImageDraw.Draw(mask).ellipse((2, 2, width - 3, height - 3), fill=255)
    x, y = int(rng.integers(left, right - width)), int(rng.integers(HEIGHT - height))
    patch = ImageOps.mirror(patch) if rng.random() < 0.5 else patch
    scene.paste(patch, (x, y), mask.filter(ImageFilter.GaussianBlur(1.5)))
    return x, y, x + width, y + height
