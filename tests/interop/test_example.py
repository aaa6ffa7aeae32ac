"""The example of docs/go-fleet.md."""

import os
import runpy
import subprocess

from tests.interop.go import ROOT, build_go
from tests.support.workers import serving

EXAMPLE = ROOT / "examples" / "go_fleet"


def test_a_go_service_hands_a_job_to_python_and_hears_back(url, monkeypatch):
    program = build_go(EXAMPLE)
    monkeypatch.setenv("SOLOQ_URL", url)
    app = runpy.run_path(str(EXAMPLE / "reviews.py"))["app"]
    with app.client, serving(app):
        printed = subprocess.check_output([program], env=os.environ, text=True, timeout=60)
    assert printed == "review 7 is happy\n"


def test_the_page_shows_the_examples_own_code():
    page = (ROOT / "docs" / "go-fleet.md").read_text()
    for language, file in ("go", "main.go"), ("python", "reviews.py"):
        shown = page.split(f"```{language}\n")[1].split("```")[0]
        assert all(part in (EXAMPLE / file).read_text() for part in shown.split("\n\n"))
