"""One self-contained HTML page of text, tables and figures. All text is escaped."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from pdeguard.io.atomic import PathLike, replacing

# Shared by all plots, and distinct for colour-blind readers.
TRUTH, BEFORE, AFTER, LIMIT = "#222222", "#E69F00", "#0072B2", "#D55E00"


@dataclass(frozen=True)
class Animation:
    """A figure that `show(frame)` changes. It loops, and rests on its last frame."""

    figure: Figure
    show: Callable[[int], None]
    frames: int


@dataclass(frozen=True)
class Section:
    """A heading, then paragraphs, figures with their captions, and a table whose first row is its header."""

    title: str
    paragraphs: Sequence[str] = ()
    figures: Sequence[tuple[Figure | Animation, str]] = ()
    table: Sequence[Sequence[str]] = ()


def write_page(path: PathLike, title: str, sections: Sequence[Section]) -> None:
    """Write the page, which needs no other file."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("pdeguard", "report"), autoescape=True)
    html = templates.get_template("page.html").render(title=title, sections=sections, embed=_embed)
    with replacing(path) as draft:
        draft.write_text(html, encoding="utf-8")


def _embed(picture: Figure | Animation) -> str:
    buffer, kind = io.BytesIO(), "png" if isinstance(picture, Figure) else "gif"
    if isinstance(picture, Figure):
        picture.savefig(buffer, format=kind, dpi=130)
    else:
        canvas, stills = FigureCanvasAgg(picture.figure), []
        for frame in range(picture.frames):
            picture.show(frame)
            pixels, size = canvas.print_to_buffer()
            stills.append(Image.frombytes("RGBA", size, pixels).convert("RGB"))
        milliseconds = [150] * (picture.frames - 1) + [1500]
        stills[0].save(buffer, kind, save_all=True, append_images=stills[1:], duration=milliseconds, loop=0)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
