"""``python -m mmllocnet``, which equals the ``mmllocnet`` command."""

from .apis.commands import main

if __name__ == '__main__':
    main()
