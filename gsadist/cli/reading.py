"""The commands that only read stores."""

from typing import Any

import click

import gsadist as gs
from gsadist.cli import shell

_out_option = click.option("--out", metavar="FILE", help="Write a CSV or xlsx file instead.")


@click.command()
@click.argument("store")
@shell.view_options
@click.option("--second-order", is_flag=True, help="Print the indices of pairs.")
@_out_option
def indices(store: str, second_order: bool, out: str | None, **view: Any) -> None:
    """Print the indices and their 95 % intervals as CSV."""
    results = gs.open_results(store)
    shell.write_frame(results.table("pair" if second_order else "parameter", **view), out)
    shell.say(results.notes(**view))


@click.command()
@click.argument("store")
@shell.criterion_options
@shell.view_options
@shell.format_option("table", "csv")
@_out_option
def screen(store: str, **options: Any) -> None:
    """Say which parameters are influential, negligible or undecided."""
    shell.print_screening(gs.open_results(store), **options)


@click.command()
@click.argument("store")
@click.argument("name", type=click.Choice(["bands", "weighted", "prcc", "pawn", "delta"]))
@_out_option
def measure(store: str, name: str, out: str | None) -> None:
    """Print a further measure from the stored runs as CSV."""
    from gsadist.analysis.frames import dataset_frame

    results = gs.open_results(store)
    dataset = getattr(results, name)() if name in ("bands", "weighted") else results.measure(name)
    shell.write_frame(dataset_frame(dataset), out)


@click.command()
@click.argument("store")
@shell.format_option("text", "json")
def status(store: str, style: str) -> None:
    """Show progress, failures and convergence, also during a run."""
    from gsadist.workflow.opening import open_any

    shell.print_facts(open_any(store).status(), style)


@click.command()
@click.argument("stores", nargs=-1, required=True)
@shell.criterion_options
@click.option(
    "--show",
    type=click.Choice(["pairs", "maxima", "verdicts", "convergence"]),
    default="pairs",
    show_default=True,
)
@shell.format_option("table", "csv")
def compare(stores: tuple[str, ...], show: str, style: str, **criterion: Any) -> None:
    """Compare how several analyses rank and screen the parameters, or how fits fit."""
    from gsadist.workflow.opening import open_any

    write = shell.write_frame if style == "csv" else shell.print_frame
    first = open_any(stores[0], **criterion)
    if isinstance(first, gs.Fit):
        return write(gs.compare_fits([first, *stores[1:]]).reset_index())
    comparison = gs.compare([first, *stores[1:]], **criterion)
    frame = comparison.convergence() if show == "convergence" else getattr(comparison, show)
    write(frame.reset_index(drop=show == "pairs"))


@click.command()
@click.argument("store")
@click.option(
    "--out", required=True, metavar="FILE", help="An HTML page, or an xlsx workbook of its tables."
)
@shell.criterion_options
def report(store: str, out: str, **criterion: Any) -> None:
    """Write a self-contained report of an analysis or a calibration."""
    shell.log.info("Wrote %s.", gs.write_report(store, out, **criterion))
