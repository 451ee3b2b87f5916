"""Ordinary data sets, from their folder and their sheet alone."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

import fedlens
from fedlens import FedlensError
from fedlens.cli import app
from tests.helpers import cohort_of, command
from tests.public_sheets import SHEETS, write


@pytest.mark.parametrize("name", SHEETS)
def test_a_public_sheet_is_read_rightly_or_its_line_is_offered(project, name):
    stand_in = SHEETS[name]
    source, labels = write(stand_in, project / "set")
    words = ["inspect", str(source["path"]), str(source["sheet"])]
    if stand_in.line:
        words.append(f"data.sites.data.sheet.{stand_in.line}")
        with pytest.raises(FedlensError) as caught:
            CliRunner().invoke(app, words[:-1], catch_exceptions=False)
        assert words[-1] in str(caught.value).replace(". ", " ").split()
    said = CliRunner().invoke(app, words, catch_exceptions=False).output
    assert f"Groups   {stand_in.groups}," in said

    asked = dict([words[-1].split("=")]) if stand_in.line else {}
    found, written = (
        fedlens.prepare(params).manifest
        for params in (
            fedlens.load_params({"data": {"sites": {"data": source}}}, asked),
            fedlens.load_params("params/set.yaml"),
        )
    )
    assert dict(zip(found["path"], found["label"], strict=True)) == labels
    assert found["group"].nunique() == stand_in.groups
    assert written.equals(found)


def test_inspect_needs_no_pytorch_and_overwrites_nothing(images, project):
    (images / "notes.txt").write_text("x")
    words = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "fedlens",
        "inspect",
        images,
        "--write=p.yaml",
    ]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr
    for line in (
        "benign (20), malignant (20)",
        "Positive malignant",
        "notes.txt: it is not an image",
    ):
        assert line in done.stdout
    (project / "p.yaml").write_text("seed: 1")
    assert "may hold your edits" in command("inspect", images, "--write=p.yaml").stderr
    assert (project / "p.yaml").read_text() == "seed: 1"


def test_a_combination_that_the_params_name_is_a_class(project):
    source, _ = write(SHEETS["NIH"], project)
    merged = {"data.relabel": {"Nodule|Effusion": "Effusion", "Mass|Nodule": None}}
    assert cohort_of(source, merged).classes == ("Effusion", "No Finding")
    with pytest.raises(FedlensError, match="Did you mean 'Effusion'"):
        cohort_of(source, {"data.sites.a.sheet.finding": "Efusion"})
