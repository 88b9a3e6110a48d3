"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from stillhouse.cli.app import app


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...", help="Runs' folders, finished or not.")],
    output: Annotated[
        Path | None, typer.Option(help="Default: report.html in the run's folder, or comparison.html for several.")
    ] = None,
) -> None:
    """Write a run's report again, or compare several runs in one."""
    from stillhouse.commands.report import report

    print(report(runs, output))
