"""Detect objects in images, and write detections.json and pictures/."""

import argparse
import importlib
from pathlib import Path

from mmllocnet import Detector
from mmllocnet.apis import cli
from mmllocnet.apis.batch import detect_to_directory, list_input_images
from mmllocnet.apis.bit_depth import describe_bit_depth
from mmllocnet.utils.coco import DETECTIONS_FILE
from mmllocnet.utils.errors import raise_together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', help='model.pth or an epoch_*.pth')
    parser.add_argument('inputs', nargs='+', metavar='IMAGE_OR_DIRECTORY')
    parser.add_argument('--out', required=True, help='the output directory')
    parser.add_argument('--score-thr', type=float, help="drop weaker boxes (default: the model's)")
    parser.add_argument('--no-pictures', action='store_true', help=f'write only {DETECTIONS_FILE}')
    parser.add_argument('--tta', action='store_true', help='average over scales and flips')
    parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU if there is one)')
    parser.add_argument(
        '--backbone-weights',
        metavar='FILE',
        help="a local copy of the backbone's pretrained weights (default: the hub's)",
    )
    parser.add_argument(
        '--import',
        dest='modules',
        action='append',
        default=[],
        metavar='MODULE',
        help='import a module that registers your own components',
    )
    args = parser.parse_args()
    for module in args.modules:
        importlib.import_module(module)

    image_root, image_paths = list_input_images(args.inputs)
    detector = Detector(
        args.checkpoint,
        args.score_thr,
        args.device,
        args.tta,
        backbone_weights=args.backbone_weights,
    )
    detector.fit_bit_depth(image_paths)
    if detector.bit_depth is not None:
        print(describe_bit_depth(detector.bit_depth))
    errors = detect_to_directory(detector, image_root, image_paths, args.out, not args.no_pictures)
    if image_count := len(image_paths) - len(errors):
        print(
            f'Wrote {Path(args.out, DETECTIONS_FILE)}: {image_count} of {len(image_paths)} images'
        )
    raise_together('Images that could not be read', errors)


if __name__ == '__main__':
    cli.run(main)
