"""The README and the docs: their code runs, their links lead somewhere, and they are current."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from docs import make_api
from tests.tools import samples

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def each(paths):
    return pytest.mark.parametrize("page", paths, ids=[path.name for path in paths])


def run_samples(page, folder):
    settings = {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "tests.tools.samples", page]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, encoding="utf-8"
    )


@pytest.mark.slow
@each([page for page in PAGES if any(b[0] in samples.PYTHON for b in samples.blocks(page))])
def test_the_samples_run(page, tmp_path):
    done = run_samples(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_block", "complaint"), [("assert n == 1", "line 7"), (">>> n\n1", "Got:\n    8")]
)
def test_a_wrong_sample_fails(last_block, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        f"```python\nimport jax\nn = jax.device_count()\n```\n\n```python\n{last_block}\n```\n"
    )
    done = run_samples(page, tmp_path)
    assert done.returncode == 1 and complaint in done.stdout + done.stderr


@each(PAGES)
def test_no_block_escapes_by_naming_no_language(page):
    assert [line for language, line, _ in samples.blocks(page) if not language] == []


def tokens(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return MarkdownIt().enable("table").parse(text)


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    headings = (parsed[n + 1].content for n, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES + NOTEBOOKS)
def test_relative_links_resolve(page):
    def is_broken(link):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme or not target.exists():
            return not url.scheme
        return target.suffix == ".md" and url.fragment and url.fragment not in anchors(target)

    inline = (child for token in tokens(page) for child in token.children or ())
    links = (token.attrs.get("href") or token.attrs.get("src") for token in inline)
    assert [link for link in links if link and is_broken(link)] == []


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), (
        "Run `python -m docs.make_api`."
    )


@each(NOTEBOOKS)
def test_a_saved_notebook_reads_well_unrun(page):
    text = page.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells), "such as the times of a run"
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any(o["output_type"] == "error" or o.get("name") == "stderr" for o in outputs)
    assert not re.search(r"site-packages|/tmp/ipy| at 0x", text)
    assert len(text) < 300_000
