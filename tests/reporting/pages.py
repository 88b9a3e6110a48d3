"""Reads a report as a browser would, and holds the awkward texts that the tests put into one."""

import json
from html.parser import HTMLParser

MARKUP = "<script>x()</script><i>{{7*7}}&amp;"
TOKEN = "hf_" + "aB3" * 11


class Page(HTMLParser):
    """`text`, the `tags` with their attributes, and the cells of each table's `rows`."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.rows, self._in_cell = "", [], [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    def sources(self, tag):
        return [attributes["src"] for name, attributes in self.tags if name == tag]

    def row(self, label):
        """The first row that starts so, by the titles of its columns."""
        number = next(n for n, row in enumerate(self.rows) if row[0].startswith(label))
        titles = next(row for row in self.rows[number::-1] if not row[0])
        return {title.rstrip("↑↓"): cell for title, cell in zip(titles[1:], self.rows[number][1:], strict=True)}


def findings(run):
    return json.loads((run / "report.json").read_bytes())


def plain(spans):
    return "".join(text for text, _ in spans)
