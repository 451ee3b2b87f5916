"""The manual's commands exist, and the tutorial's code runs. `make docs` checks the links."""

import re

import pytest
import typer

import fedlens
from fedlens.cli import app
from tests.helpers import REPOSITORY, TINY_WORDS, command, tiny_params

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_command_that_a_page_names_exists(page):
    code = "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text()))
    phony = re.findall(r"(?m)^\.PHONY:(.*)", (REPOSITORY / "Makefile").read_text())
    known = {"make": " ".join(phony).split(), "fedlens": typer.main.get_command(app).commands}
    named = re.findall(r"(?m)(?:^|`)(make|fedlens) ([a-z][a-z-]+)", code)
    assert [pair for pair in named if pair[1] not in known[pair[0]]] == []


def test_the_tutorials_code_runs(images, capsys):
    fedlens.train(tiny_params(images))
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text())
    exec(code, {})
    assert "gain_high" in capsys.readouterr().out


@pytest.mark.slow
def test_the_study_notebook_runs(images):
    done = command("run", "study", "--data", images, "train.strategy=fedavg", *TINY_WORDS)
    assert done.returncode == 0, done.stderr
    assert {"fedavg", "__main__:FocalMomentum"} <= {
        name.split()[0] for name in fedlens.list_runs()["name"]
    }
