"""The manual's commands exist, and the tutorial's code runs. `make docs` checks the links."""

import re
from pathlib import Path

import pytest
import typer

import fedlens
from fedlens.cli import app
from tests.helpers import REPOSITORY, SOLVED, TINY_WORDS, command, tiny_params

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_command_that_a_page_names_exists(page):
    code = "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text()))
    phony = re.findall(r"(?m)^\.PHONY:(.*)", (REPOSITORY / "Makefile").read_text())
    targets = re.findall(r"(?m)(?:^|`)make ([a-z][a-z-]+)", code)
    assert set(targets) <= set(" ".join(phony).split())
    for line in re.findall(r"(?m)(?:^|`)fedlens ([a-z][^`\n#|]*)", code):
        words, found = line.split(), typer.main.get_command(app)
        while words and hasattr(found, "commands") and words[0][0] != "-":
            assert words[0] in found.commands, line
            found = found.commands[words.pop(0)]
        flags = {
            "--help",
            *(flag for one in found.params for flag in one.opts + one.secondary_opts),
        }
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_the_tutorials_code_runs(images, capsys):
    fedlens.train(tiny_params(images))
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text())
    exec(code, {})
    assert "gain_high" in capsys.readouterr().out


@pytest.mark.slow
def test_the_outcomes_notebook_runs():
    sites = ("university", "regional", "rural")
    few = (f"data.sites.{site}.synthetic.patients=40" for site in sites)
    tiny = (f"{key}={value}" for key, value in SOLVED.items())
    done = command(
        "run",
        "outcomes",
        REPOSITORY / "params/grades.yaml",
        *few,
        *tiny,
        "evaluate.baselines=[standalone]",
    )
    assert done.returncode == 0, done.stderr
    (report,) = Path("runs").glob("*/report/report.html")
    assert all(words in report.read_text() for words in ("referable", "What the images add"))


@pytest.mark.slow
def test_the_study_notebook_runs(images):
    done = command("run", "study", "--data", images, "train.strategy=fedavg", *TINY_WORDS)
    assert done.returncode == 0, done.stderr
    assert {"fedavg", "__main__:FocalMomentum"} <= {
        name.split()[0] for name in fedlens.list_runs()["name"]
    }
