"""The manual as a site. Its pages are plain Markdown, which reads the same in the repository."""

import re
import subprocess
import sys
from pathlib import Path

import pdeguard

project, release = "pdeguard", pdeguard.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 4
highlight_language = "none"
smartquotes = False  # which would make a dash of an option's two hyphens

default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]  # which lets one entry name several
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path, html_css_files = ["site.css"], ["site.css"]
html_copy_source = html_show_copyright = False


def prepare_page(app, name, source):
    """Fill the pages that are made from elsewhere, and give a file's name as the caption of its block."""
    if name == "changelog":
        source[0] = (Path(app.confdir).parent / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    elif name == "commands":
        command = [sys.executable, "-m", "typer", "pdeguard.cli", "utils", "docs", "--name", "pdeguard"]
        listing = subprocess.check_output(command, encoding="utf-8")
        source[0] += listing[listing.index("\n## ") :]
    text = source[0].replace("](../CHANGELOG.md", "](changelog.md")
    source[0] = re.sub(r'^```(\w+) title="(.+)"$', r"```{code-block} \1\n:caption: \2\n", text, flags=re.M)


def escape_docstring(app, what, name, obj, options, lines):
    """Backticks are a docstring's only markup, so (batch, *grid), |u| and run_*.nc are text."""
    markup = re.compile(r"(`[^`]*`)|[*|]|_\b")
    lines[:] = [markup.sub(lambda found: found[1] or f"\\{found[0]}", line) for line in lines]
    lines[:] = [re.sub(r"`[A-Z]\w+\.\w+`", r":py:obj:\g<0>", line) for line in lines]  # a method is a link


def setup(app):
    app.connect("source-read", prepare_page)
    app.connect("autodoc-process-docstring", escape_docstring, priority=100)  # before Napoleon adds markup
