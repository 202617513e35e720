"""The commands that start from a study, or that solve."""

import contextlib
import sys
from typing import Any

import click

import gsadist as gs
from gsadist.cli import shell
from gsadist.cli.shell import log


@click.command()
@click.argument("study")
@shell.store_option
@shell.design_options
@click.option(
    "--prescreen",
    type=int,
    metavar="N",
    help="First set parameters aside with N Morris trajectories.",
)
@click.option(
    "--second-order", is_flag=True, default=None, help="Also run what second-order indices need."
)
@shell.accept_option
@click.option("--max-runs", type=int, help="Stop after this many new runs.")
@click.option("--max-seconds", type=float, help="Start no new work after this long.")
@shell.cluster_options
def run(study: str, store: str, **options: Any) -> None:
    """Run or resume a study, and print its ranked screening."""
    results = gs.run(study, store, **options)
    if not results.shortfall or results.samples >= 2:
        shell.print_screening(results)
    shell.exit_if_short(results.shortfall)


@click.command()
@click.argument("study")
@click.option(
    "--table", metavar="FILE", help="Parameter values, one run a row. By default nominal values."
)
@click.option("--metrics", is_flag=True, help="Report the PK metrics, not the time courses.")
@click.option("--rtol", type=float)
@click.option("--atol", type=float)
def simulate(study: str, table: str | None, **options: Any) -> None:
    """Simulate given parameter values, and print the outputs as CSV."""
    with contextlib.redirect_stdout(sys.stderr):  # A model's function may print.
        values = gs.simulate(study, table, **options)
    last = "metric" if "metric" in values.dims else "time"
    frame = values.to_series().reset_index()
    columns = ["sample", "compound", last, "value", *["scenario"] * ("scenario" in values.dims)]
    shell.write_frame(frame.reindex(columns=columns))
    if frame.value.isna().all():
        sys.exit(1)


@click.command()
@click.argument("study")
@click.option("--step", type=float, default=0.01, show_default=True, help="The relative change.")
def local(study: str, step: float) -> None:
    """Print local normalised sensitivity coefficients as CSV."""
    from gsadist.analysis.frames import dataset_frame

    shell.write_frame(dataset_frame(gs.local_sensitivities(study, step=step)))


@click.command()
@click.argument("study")
@shell.design_options
@shell.format_option("text", "json")
def check(study: str, style: str, **options: Any) -> None:
    """Validate a study, and estimate its runs, time and disk."""
    facts = gs.check(study, **options)
    shell.print_facts(facts, style)
    limit = " It stops once converged, so these are upper limits." * facts["until_converged"]
    log.info("The study is valid.%s", limit)


@click.command()
@click.argument("name")
@click.option("--out", metavar="FILE", help="By default NAME.toml.")
def init(name: str, out: str | None) -> None:
    """Write a study to edit, from a bundled NAME, a model file, or a calibration's store."""
    from gsadist.workflow import starter

    log.info("Wrote %s. Edit it, then: gsadist check %s", *[starter.init(name, out)] * 2)


@click.command()
@click.argument("study")
@click.option(
    "--data", required=True, metavar="FILE", help="Observations: a tidy or NONMEM-style table."
)
@shell.store_option
@click.option(
    "--screened", metavar="STORE", help="Calibrate what this analysis did not find negligible."
)
@click.option(
    "--parameters", metavar="A,B,...", help="Calibrate these. By default all with a prior."
)
@click.option("--level", help="pooled or population.")
@click.option("--chains", type=int)
@click.option("--warmup", type=int, help="Draws to tune on and discard.")
@click.option("--draws", type=int, help="Draws to keep. By default they grow until converged.")
@click.option("--max-draws", type=int, help="The limit of that growth.")
@click.option("--seed", type=int)
@click.option("--prior-only", is_flag=True, help="Only check that the priors cover the data.")
@click.option("--max-seconds", type=float, help="Start no new round after this long.")
@shell.cluster_options
def calibrate(study: str, data: str, store: str, parameters: str | None, **options: Any) -> None:
    """Fit parameters to observations by MCMC, and print the posterior."""
    names = [name.strip() for name in parameters.split(",")] if parameters else None
    fit = gs.calibrate(study, data, store, parameters=names, **options)
    if fit.has_draws:
        shell.print_frame(fit.summary(), "{:.4g}")
        shell.say(fit.notes())
    log.info("For plots: gsadist report %s --out FILE.html", store)
    shell.exit_if_short(fit.shortfall)


@click.command()
@click.argument("screened", metavar="STORE")
@shell.criterion_options
@click.option(
    "--samples", type=int, help="By default as many as the screening, and at least 1,024."
)
@click.option("--study", help="Needed if the model is a Python function.")
@shell.cluster_options
def confirm(screened: str, **options: Any) -> None:
    """Measure the variance lost by fixing all negligible parameters at once."""
    results = gs.confirm(screened, **options)
    shell.write_frame(results.table())
    shell.say(results.notes())


@click.command()
@click.argument("store")
@click.option("--repair", is_flag=True, help="Solve damaged chunks again.")
@click.option("--study", help="Needed to repair if the model is a Python function.")
@shell.cluster_options
def verify(store: str, **options: Any) -> None:
    """Check every chunk of a store against its checksum."""
    problems = gs.verify(store, **options)
    for problem in problems:
        click.echo(f"{'repaired' if options['repair'] else 'damaged'}: {problem}")
    if problems and not options["repair"]:
        raise gs.InputError(f"{store} is damaged. Run `gsadist verify --repair`.")
    log.info("The store is intact.")


@click.command()
@click.argument("study")
@shell.store_option
@shell.design_options
def design(study: str, store: str, **options: Any) -> None:
    """Print as CSV the runs that an outside simulator has still to do."""
    from gsadist.tables import write_csv
    from gsadist.workflow.outside import design_parts

    for i, frame in enumerate(design_parts(study, store, **options)):
        write_csv(frame, sys.stdout, header=i == 0)


@click.command()
@click.argument("store")
@click.argument("tables", nargs=-1, metavar="FILE...")
@click.option("--finish", is_flag=True, help="Count the runs that have not come back as failed.")
def ingest(store: str, tables: tuple[str, ...], finish: bool) -> None:
    """Read an outside simulator's outputs into a store."""
    results = gs.ingest(store, *tables, finish=finish)
    if results.available == results.store.attributes["planned"]:
        shell.print_screening(results)
