"""The command line: arguments, messages and exit codes. Commands import what they need late."""

import atexit
import gc
import logging
import os
import sys
import warnings

import click

from gsadist.cli import reading, running
from gsadist.cli.shell import configure_logging
from gsadist.errors import ConvergenceWarning, GsadistError, InputError
from gsadist.version import __version__

log = logging.getLogger("gsadist")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="gsadist")
def gsadist() -> None:
    """Global sensitivity analysis and calibration of PBPK models.

    A STUDY is a TOML file or a bundled name, such as acetaminophen. Data go to stdout and messages
    to stderr. Exit codes: 0 done, 2 bad input, 3 budget ended before convergence, 1 anything else.
    """


for module in (running, reading):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            gsadist.add_command(command)


def main() -> None:
    # Parallel work is Dask's; BLAS threads would only compete with it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The libraries' objects live until exit, so looking through them for garbage only costs time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    configure_logging("text")
    warnings.simplefilter("ignore", ConvergenceWarning)
    try:
        gsadist(prog_name="gsadist")
    except GsadistError as error:
        log.error("%s", error, extra={"fields": {"event": "error"}})
        sys.exit(2 if isinstance(error, InputError) else 1)
