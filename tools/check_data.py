"""Name the layout of a config's data, count its images by class, and list its faults."""

from mmllocnet.apis import cli
from mmllocnet.apis.data_check import check_data


def main() -> None:
    args = cli.config_parser(__doc__, launchable=False).parse_args()
    for line in check_data(cli.config_from(args)):
        print(line, flush=True)


if __name__ == '__main__':
    cli.run(main)
