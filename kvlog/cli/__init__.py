"""The `kvlog` command. Its arguments and output are public; this package's names are not."""

import sys
from typing import NoReturn

from kvlog.cli.app import run


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
