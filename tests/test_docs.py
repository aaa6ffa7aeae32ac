"""The examples of the README and of each docs page run, and their links lead somewhere.

A page's python blocks are joined into one script. `<!-- not run: REASON -->` before a block leaves it out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*).*\n((?s:.*?))^```$", re.MULTILINE)
LINK = re.compile(r"""\]\(([^)\s]+)\)|(?:src|srcset|href)="([^"]+)\"""")
SOURCE = ROOT / "src/soloq"
SOURCE_PATH = re.compile(r"`([\w./-]+(?:/|\.(?:py|lua|md|toml|jsonl)))`")


def script_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block[2] == "python" and not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + block[3]
    return script


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, url, tmp_path):
    # The page's own name could hide a library, as django.py would.
    script = tmp_path / "example.py"
    script.write_text(script_of(page))
    ran = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"SOLOQ_URL": url},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ran.returncode == 0, f"line numbers are those of {page.name}:\n{ran.stdout}\n{ran.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose_of(page)))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", ["docs/architecture.md", "docs/stored-format.md", "CONTRIBUTING.md"])
def test_the_paths_in_the_guides_to_the_code_exist(name):
    paths = SOURCE_PATH.findall(prose_of(ROOT / name))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (SOURCE / path).exists()] == []
