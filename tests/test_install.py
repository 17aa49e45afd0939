import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    def run(*arguments, **options):
        return subprocess.run([sys.executable, *arguments], check=True, cwd=tmp_path, text=True, **options)

    run("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[1])
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("*.whl"))
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = run("-c", "import pdeguard; print(pdeguard.__file__)", env=installed, capture_output=True).stdout
    assert where.startswith(str(tmp_path))
    brief = "import pdeguard.bench.demo as demo; demo.TEST_CASES = 3; import pdeguard.__main__"
    run("-c", brief, "demo", "--steps", "1", env=installed)
    page = (tmp_path / "demo" / "report.html").read_text()
    assert page.count('src="data:image/png') == 3 and "http" not in page.split("<body>")[0]
