"""The command line. Each command imports its work when it runs, so that `--help` never waits for torch."""

import logging
import os
import re
import sys
from contextlib import suppress
from importlib import import_module

from stillhouse.cli.app import app, leads
from stillhouse.errors import InputError, Interrupted, StillhouseError, disk_explained
from stillhouse.terminal import show_notices

for _name in ("distill", "train", "check", "shrink", "use", "export", "report"):  # in the order of `--help`
    import_module(f"stillhouse.cli.{_name}")


def main() -> None:
    words = sys.argv[1:]
    if len(words) > 1 and re.match(r"--local[_-]rank=", words[0]):  # launchers put it before the command
        words = [words[1], words[0], *words[2:]] if words[1] == "train" else words[1:]
    show_notices()
    if not leads():
        logging.disable(logging.WARNING)
    try:
        with disk_explained():
            app(words, prog_name="stillhouse")
    except Interrupted as stop:
        if leads():
            with suppress(OSError):  # the terminal may be what closed
                print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except StillhouseError as error:
        where = "" if leads() else f" on rank {os.environ['RANK']}"  # it may be the only one that has this error
        print(f"Error{where}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
