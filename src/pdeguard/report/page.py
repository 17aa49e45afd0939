"""One self-contained HTML page of text, tables and figures. All text is escaped."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
from matplotlib.figure import Figure

from pdeguard.io.atomic import PathLike, replacing

# Shared by all plots, and distinct for colour-blind readers.
TRUTH, BEFORE, AFTER, LIMIT = "#222222", "#E69F00", "#0072B2", "#D55E00"


@dataclass(frozen=True)
class Section:
    """A heading, then paragraphs, figures with their captions, and a table whose first row is its header."""

    title: str
    paragraphs: Sequence[str] = ()
    figures: Sequence[tuple[Figure, str]] = ()
    table: Sequence[Sequence[str]] = ()


def write_page(path: PathLike, title: str, sections: Sequence[Section]) -> None:
    """Write the page, which needs no other file."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("pdeguard", "report"), autoescape=True)
    html = templates.get_template("page.html").render(title=title, sections=sections, png=_png)
    with replacing(path) as draft:
        draft.write_text(html, encoding="utf-8")


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return base64.b64encode(buffer.getvalue()).decode()
