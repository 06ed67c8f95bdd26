"""Write report.html again from the files of a finished run."""

import argparse

from mmllocnet.apis import cli, write_report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('work_dir', help='the directory of the run')
    parser.add_argument('--data-root', help='the root of the training images, if they have moved')
    args = parser.parse_args()
    print(f'Wrote {write_report(args.work_dir, args.data_root)}')


if __name__ == '__main__':
    cli.run(main)
