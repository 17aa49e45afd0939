"""Every example in the README and the manual runs: each page's blocks in order, in an empty folder.

A page's examples also make its pictures, which replace the committed ones where REMAKE_PICTURES is set.
"""

import base64
import inspect
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image

import pdeguard
from pdeguard.baselines.catalogue import BASELINES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(python|bash|toml)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PICTURE = re.compile(r"\]\(pictures/([\w-]+\.png)\)")


def picture_made(name):
    """`a.png` as the examples saved it, or for `a-2.png` the second figure of their report `a.html`."""
    if numbered := re.fullmatch(r"(\w+)-(\d+)\.png", name):
        figures = re.findall(r'"data:image/png;base64,([^"]+)"', Path(f"{numbered[1]}.html").read_text())
        return Image.open(io.BytesIO(base64.b64decode(figures[int(numbered[2]) - 1]))).convert("RGB")
    return Image.open(name).convert("RGB")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
@patch.dict(BASELINES)  # an example adds a method, which later tests must not find
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {"__name__": "example"}
    for language, title, code in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "bash":
            subprocess.run(["bash", "-euc", code], check=True, timeout=600)
    for name in PICTURE.findall(page.read_text()):
        picture = picture_made(name)
        if os.environ.get("REMAKE_PICTURES"):
            small = picture.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            small.save(page.parent / "pictures" / name, optimize=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_picture_is_made_by_a_page():
    shown = {name for page in PAGES for name in PICTURE.findall(page.read_text())}
    assert {path.name for path in (ROOT / "docs").rglob("*.png")} == shown


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in PAGES)
    assert not set(pdeguard.__all__) - set(re.findall(r"^\.\. auto\w+:: (\w+)", text, re.MULTILINE))


def test_the_public_names_document_each_argument():
    lacking = {}
    for name in pdeguard.__all__:
        if inspect.isfunction(public := getattr(pdeguard, name)) or not issubclass(public, Exception):
            arguments = inspect.signature(public).parameters.values()
            named = {one.name for one in arguments if one.kind != one.VAR_KEYWORD}
            lacking[name] = named - set(re.findall(r"\w+", inspect.getdoc(public)))
    assert not {name: arguments for name, arguments in lacking.items() if arguments}
