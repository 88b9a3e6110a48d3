"""A report takes longer than a tiny run, so the suite's runs end without one. The fixture `reports` puts it back."""

from stillhouse.training.reporter import Reporter

REAL = {name: getattr(Reporter, name) for name in ("finish", "_write_page")}


def skip_reports(skip):
    for name, method in REAL.items():
        setattr(Reporter, name, (lambda _: None) if skip else method)


def skipped():
    return Reporter.finish is not REAL["finish"]
