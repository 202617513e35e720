"""Options and output that several commands share."""

import json
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import click

log = logging.getLogger("gsadist")

Decorator = Callable[[Any], Any]
EXIT_BUDGET = 3


class _Handler(logging.Handler):
    def __init__(self, as_json: bool):
        super().__init__()
        self.wants_lines = as_json

    def emit(self, record: logging.LogRecord) -> None:
        line, level = record.getMessage(), record.levelname
        if self.wants_lines:
            when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            entry = {"time": when, "level": level.lower(), "message": line}
            line = json.dumps(entry | getattr(record, "fields", {}))
        elif record.levelno > logging.INFO:
            line = f"{level.capitalize()}: {line}"
        print(line, file=sys.stderr, flush=True)


def configure_logging(style: str) -> None:
    log.handlers, log.propagate = [_Handler(style == "json")], False
    log.setLevel(logging.INFO)
    # Dask's own errors reach the user as one of ours.
    logging.getLogger("distributed").disabled = True
    for name in (
        "distributed.client",
        "distributed.batched",
        "distributed.comm.tcp",
        "tornado.application",
        "asyncio",
    ):
        logging.getLogger(name).disabled = True


def stack(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def format_option(*choices: str) -> Decorator:
    return click.option(
        "--format", "style", type=click.Choice(choices), default=choices[0], show_default=True
    )


store_option = click.option(
    "--store", required=True, metavar="PATH", help="A Zarr store: a path or a URL."
)
design_options = stack(
    click.option("--method", help="sobol, jansen, owen, efast, morris or shapley."),
    click.option(
        "--samples", type=int, help="Base samples. By default they double until converged."
    ),
    click.option("--max-samples", type=int, help="The limit of that doubling."),
    click.option("--replicates", type=int, help="eFAST's replicates."),
    click.option("--correlated", help="latent, grouped, kucherenko or independent."),
    click.option("--seed", type=int),
)
cluster_options = stack(
    click.option("--workers", type=int, help="Cores to use on this machine. By default all."),
    click.option(
        "--scheduler", "client", metavar="ADDRESS", help="A Dask scheduler, or its scheduler file."
    ),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        is_eager=True,
        expose_value=False,
        callback=lambda _context, _option, style: configure_logging(style),
    ),
)
criterion_options = stack(
    click.option("--cutoff", type=float, help="By default 0.05, or 0.1 for Morris."),
    click.option("--rule", help="total or main-or-interaction."),
)
accept_option = click.option(
    "--accept-failures",
    is_flag=True,
    default=None,
    help="Give indices even if over 1 % of samples failed.",
)
view_options = stack(
    click.option("--samples", type=int, help="Use only the first base samples."),
    click.option("--transform", help="none or log."),
    click.option("--floor", type=float, help="The least value whose logarithm is taken."),
    click.option("--estimator", help="sobol, jansen or homma-saltelli, which read the same runs."),
    accept_option,
)


def write_frame(frame: Any, out: str | None = None) -> None:
    """CSV on stdout, or a CSV or xlsx file."""
    from gsadist import tables

    if out:
        tables.require_suffix(out, ".csv", ".xlsx")
    with tables.writing(out or "the output"):
        if out and out.lower().endswith(".xlsx"):
            tables.write_xlsx({"table": frame}, out)
        elif out:
            with open(os.path.expanduser(out), "w", encoding="utf-8", newline="") as file:
                tables.write_csv(frame, file)
        else:
            tables.write_csv(frame, sys.stdout)


def print_frame(frame: Any, number: str = "{:.3f}") -> None:
    """A DataFrame or a dict of arrays, aligned for reading, without columns that are empty."""

    def cell(name: str, x: Any) -> str:
        if not isinstance(x, float):
            return str(x)
        form = "{:g}" if name == "time" else number if abs(x) < 1e6 else "{:.3g}"
        return "" if math.isnan(x) else form.format(x)

    columns = []
    for name, values in frame.items():
        if any(cells := [cell(name, x) for x in values]):
            width = max(map(len, [name, *cells]))
            pad = str.rjust if values.dtype.kind in "fi" else str.ljust
            columns.append([pad(text, width) for text in (name, *cells)])
    for row in zip(*columns, strict=True):
        click.echo("  ".join(row).rstrip())


def print_facts(facts: dict[str, Any], style: str) -> None:
    if style == "json":
        click.echo(json.dumps(facts, indent=2))
        return
    for key, value in facts.items():
        if isinstance(value, dict):
            value = [f"{name} {count:,}" for name, count in value.items()]
        if isinstance(value, bool):
            value = "yes" if value else "no"
        elif isinstance(value, int | float):
            value = f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"
        if value:
            text = ", ".join(value) if isinstance(value, list) else value
            click.echo(f"{key.replace('_', ' '):<22}{text}")


def print_screening(
    results: Any, style: str = "table", out: str | None = None, **options: Any
) -> None:
    criterion = results.criterion(options.pop("cutoff", None), options.pop("rule", None))
    columns = results.ranked(*criterion, **options)
    if style == "csv" or out:
        import pandas as pd

        write_frame(pd.DataFrame(columns), out)
    else:
        print_frame({key: x for key, x in columns.items() if key != "factor"})
    counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(columns["verdict"]).items())
    log.info(
        "%s, at cut-off %g by the rule %r. Indices are maxima over outputs.", counts, *criterion
    )
    say(results.notes(**options))


def say(notes: list[str]) -> None:
    for note in notes:
        log.info("%s", note)


def exit_if_short(shortfall: str | None) -> None:
    if shortfall:
        log.warning("%s", shortfall, extra={"fields": {"event": "budget"}})
        sys.exit(EXIT_BUDGET)
