"""A MkDocs hook. Links to source files and recipes work in the repository; the site shows their paths instead."""

import logging
import re
from pathlib import Path
from typing import Any

log = logging.getLogger("mkdocs.hooks.source_links")

REPOSITORY = Path(__file__).parents[1]
LINK = re.compile(r"\[(?P<text>[^\[\]]+)\]\(\.\./(?P<path>[^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def as_text(link: re.Match[str]) -> str:
        text, path = link["text"], link["path"]
        if not (REPOSITORY / path).exists():
            log.warning("%s links to %s, which is not in the repository.", page.file.src_uri, path)
        return text if text.startswith("`") else f"{text} (`{path}`)"

    return LINK.sub(as_text, markdown)
