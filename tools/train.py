"""``mmllocnet train`` as a script, for a checkout and for mim."""

from mmllocnet.apis import cli, commands


def main() -> None:
    cli.run_script(commands.train)


if __name__ == '__main__':
    cli.run(main)
