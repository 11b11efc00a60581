"""The ``patchfold`` command."""

import argparse
import sys
from collections.abc import Sequence

import patchfold as pf
from patchfold.cli import arguments

# What the [cli] extra installs, by the names they are imported as.
_EXTRA = ("pyvips", "matplotlib", "rich")


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parser().parse_args(argv)
    try:
        _run(options)
    except (pf.PatchfoldError, OSError, MemoryError) as error:
        print(f"patchfold: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        print(
            f"patchfold: {options.command} needs {error.name}; install patchfold with its [cli] extra",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(options: argparse.Namespace) -> None:
    """Each command imports its own libraries, so that ``info`` needs none."""
    if options.command == "info":
        from patchfold.cli import info

        info.run()
    elif options.command == "demo":
        from patchfold.cli import demo

        demo.run(options)
    else:
        from patchfold.cli.bench import command

        command.run(options)
