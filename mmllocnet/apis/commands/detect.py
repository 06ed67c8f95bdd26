"""Detect and count objects in images and videos. Run it again to resume."""

import argparse
import importlib

from ...utils.coco import DETECTIONS_FILE
from ...utils.errors import raise_together
from ...utils.videos import is_video
from ..batch import DEFAULT_FRAME_STRIDE, detect_to_directory, list_input_files
from ..bit_depth import describe_bit_depth
from ..inference import Detector
from ..object_counts import OBJECT_COUNTS_FILE


def add_arguments(parser: argparse.ArgumentParser, is_script: bool) -> None:
    parser.add_argument('checkpoint', help='model.pth or an epoch_*.pth')
    parser.add_argument(
        'inputs', nargs='+', metavar='INPUT', help='an image, a video or a directory'
    )
    parser.add_argument('--out', required=True, help='the output directory')
    parser.add_argument('--score-thr', type=float, help="drop weaker boxes (default: the model's)")
    parser.add_argument('--no-pictures', action='store_true', help='do not draw the boxes')
    parser.add_argument(
        '--frame-stride',
        type=int,
        default=DEFAULT_FRAME_STRIDE,
        metavar='N',
        help='detect in every Nth frame of a video (default: %(default)s)',
    )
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


def run_command(args: argparse.Namespace) -> None:
    for module in args.modules:
        importlib.import_module(module)

    image_root, input_paths = list_input_files(args.inputs)
    detector = Detector(
        args.checkpoint,
        args.score_thr,
        args.device,
        args.tta,
        backbone_weights=args.backbone_weights,
    )
    detector.fit_bit_depth([path for path in input_paths if not is_video(path)])
    if detector.bit_depth is not None:
        print(describe_bit_depth(detector.bit_depth))
    image_count, frame_count, errors = detect_to_directory(
        detector, image_root, input_paths, args.out, not args.no_pictures, args.frame_stride
    )
    if image_count or frame_count:
        print(
            f'Wrote {DETECTIONS_FILE} and {OBJECT_COUNTS_FILE} to {args.out}: '
            f'{image_count} images and {frame_count} video frames'
        )
    raise_together('Files that could not be read', errors)
