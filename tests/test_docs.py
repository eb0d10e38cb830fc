"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import re

import pytest
from support import ROOT, run_job, run_python

import minirt as mrt

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*/*.md"))]


def program_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.stem)
def test_a_pages_blocks_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text(program_of(page))
    done = run_python("-W", "error", "page.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_mpi_page_runs_under_mpiexec():
    done = run_job(2, "-c", program_of(ROOT / "docs/guide/mpi.md"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(
        r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


def test_every_public_name_is_in_the_manual():
    """As the start of a code span, as a word such as "send" or "load" in prose explains nothing."""
    text = re.sub(r"(?s)```.*?```", "", "\n".join(page.read_text() for page in PAGES))
    spans = re.findall(r"`([^`]+)`", text)
    named = {re.sub(r"^(with |minirt\.)", "", span) for span in spans}
    assert set(mrt.__all__) - {re.match(r"\w*", span)[0] for span in named} == set()


def test_the_architecture_page_names_functions_where_they_are():
    rows = re.findall(
        r"\| (`[^|]+`) \| `([\w/]+\.py)` \|", (ROOT / "docs/internals/architecture.md").read_text()
    )
    assert len(rows) > 10
    for names, file in rows:
        source = (ROOT / "minirt" / file).read_text()
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b", source), f"{file} has no {name}"
