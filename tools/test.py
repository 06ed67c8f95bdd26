"""Measure CorLoc on the training images and mAP on the test images, for each class."""

from mmllocnet import evaluate
from mmllocnet.apis import cli


def main() -> None:
    parser = cli.config_parser(__doc__)
    parser.add_argument('checkpoint', help='model.pth or an epoch_*.pth')
    parser.add_argument('--split', choices=['train', 'test'], help='only this one (default: both)')
    parser.add_argument('--tta', action='store_true', help='average over scales and flips')
    parser.add_argument('--show-dir', help='the directory in which to draw the detections')
    parser.add_argument(
        '--results-dir',
        help="the directory for the test split's predictions.pkl and VOC evaluation server files",
    )
    args = parser.parse_args()
    splits = [args.split] if args.split else ['train', 'test']
    evaluate(
        cli.config_from(args), args.checkpoint, splits, args.tta, args.show_dir, args.results_dir
    )


if __name__ == '__main__':
    cli.run(main)
