"""The `report` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

import stillhouse
from stillhouse.cli.app import AsJson, app


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...", help="Runs' folders, finished or not.")],
    output: Annotated[
        Path | None, typer.Option(help="Default: report.html in the run's folder, or comparison.html for several.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's report again, or compare several runs in one. --json also names the best."""
    from stillhouse.reporting.ranking import ranking
    from stillhouse.reporting.record import read_run

    page = stillhouse.report(runs, output)
    print(json.dumps({"report": str(page)} | ranking(list(map(read_run, runs)))) if as_json else page)
