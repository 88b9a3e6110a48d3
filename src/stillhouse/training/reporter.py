"""Writes a run's report when training ends, however it ends. A failure here is a warning: the run is saved already."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stillhouse.data.splits import Splits
from stillhouse.engines import World
from stillhouse.errors import InputError, first_line
from stillhouse.reporting.card import write_card
from stillhouse.reporting.record import read_findings, read_run, write_findings
from stillhouse.run.folder import RunFolder
from stillhouse.run.signals import stop_requests
from stillhouse.training.build import RunSpec
from stillhouse.training.findings import Finder, plain_facts

log = logging.getLogger(__name__)


@contextmanager
def warning_only(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001
        log.warning("%s could not be written: %s", what, first_line(error))


class Reporter:
    """Rank 0 works alone, and the others do not wait for it."""

    def __init__(self, run: RunSpec, splits: Splits, world: World, folder: RunFolder) -> None:
        self.run, self.splits, self.world, self.folder = run, splits, world, folder
        self.findings: dict[str, Any] = {}

    @contextmanager
    def training(self, steps: int) -> Iterator[None]:
        """Around the loop. A run that stops or fails gets a report of its metrics, at once."""
        if self.world.rank > 0:
            yield
            return
        with warning_only("report.json"):
            with suppress(InputError):  # all that a damaged one held is found again
                self.findings = read_findings(self.folder.path)
            if not self.folder.model.exists():  # it is of an attempt that saved nothing, maybe with another recipe
                self.findings = {}
            self.findings |= plain_facts(self.run, self.splits, steps) | {"finished": False, "notes": []}
            write_findings(self.folder.path, self.findings)
        try:
            yield
        except Exception:
            self._write_page()
            raise

    def finish(self) -> None:
        """Call it once the training's models are let go."""
        if self.world.rank > 0:
            return
        earlier = self.findings.get("models", {})
        self.findings |= {"finished": True, "models": {}, "samples": {}}
        if self.run.recipe.track.samples:
            with warning_only("The report's samples"), stop_requests() as request:
                finder = Finder(self.run, self.splits, self.world.device, lambda: request.signal > 0)
                self.findings |= finder.find(self.folder.model, read_run(self.folder.path).step or 0, earlier)
        with warning_only("report.json"):
            write_findings(self.folder.path, self.findings)
        with warning_only("The model card"):
            write_card(read_run(self.folder.path), self.folder.model)  # again, now with the teacher's own scores
        self._write_page()

    def _write_page(self) -> None:
        with warning_only("The report"):
            from stillhouse.reporting.page import write_page  # Matplotlib takes time and memory: not while training

            write_page([read_run(self.folder.path)], page := self.folder.path / "report.html")
            log.info("The report is in %s", page)
