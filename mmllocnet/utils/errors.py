"""The error for a user's mistake."""

from collections.abc import Sequence

MAX_LISTED_PROBLEMS = 20


class InputError(ValueError):
    """Bad data, settings or files. The message alone tells the user what to fix."""


class MissingFileError(InputError):
    """A list of images, or a file of annotations, is not there."""


def raise_together(title: str, problems: Sequence[str]) -> None:
    """Raise one error that counts the ``problems`` and lists the first ones, if there are any."""
    if problems:
        lines = [f'{title} ({len(problems)}):', *problems[:MAX_LISTED_PROBLEMS]]
        if len(problems) > MAX_LISTED_PROBLEMS:
            lines.append(f'... and {len(problems) - MAX_LISTED_PROBLEMS} more')
        raise InputError('\n  '.join(lines))
