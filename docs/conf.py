"""The manual as a site. Its pages are plain Markdown, which reads the same in the repository."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.util.inspect import stringify_signature

import pdeguard

project, release = "pdeguard", pdeguard.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]

myst_heading_anchors = 4
highlight_language = "none"
smartquotes = False  # which would make a dash of an option's two hyphens

default_role = "literal"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path, html_css_files = ["site.css"], ["site.css"]
html_copy_source = html_show_copyright = False

# As parameters, several attributes can share one entry.
SECTIONS = Config(
    napoleon_use_param=False,
    napoleon_use_rtype=False,
    napoleon_custom_sections=[("Attributes", "params_style")],
)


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


def convert_docstring(app, what, name, obj, options, lines):
    """Backticks are a docstring's only markup, so (batch, *grid), |u| and run_*.nc are text.

    Napoleon is not told what it documents, or it would take a property's words before a colon for a type.
    """
    text = re.sub(r"(`[^`]*`)|[*|]|_\b", lambda found: found[1] or f"\\{found[0]}", "\n".join(lines))
    text = re.sub(r"`[A-Z]\w+\.\w+`", r":py:obj:\g<0>", text)  # a method's name is a link
    lines[:] = GoogleDocstring(text.split("\n"), SECTIONS).lines()


def constructor_signature(app, what, name, obj, options, signature, returns):
    """Laws and priors inherit a `__new__` that takes anything, and autodoc would show that."""
    if what == "class" and signature == "(*args, **kwargs)":
        return stringify_signature(inspect.signature(obj), show_annotation=False), None


def setup(app):
    app.connect("source-read", prepare_page)
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("autodoc-process-signature", constructor_signature)
