"""What the report's figures plot, and that they suit a journal and a phone."""

import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from PIL import Image
from sklearn.metrics import roc_curve

import fedlens
from fedlens.display.page import write_page
from fedlens.display.plots import style
from fedlens.display.plots.evaluation import gain_forest
from fedlens.display.sections import Section
from fedlens.report import performance
from fedlens.targets.metric import Criterion
from tests.helpers import tiny_params, write_clinic

pytestmark = pytest.mark.figures
GAINS = {"gain": [0.1, -0.2], "gain_low": [0.0, -0.3], "gain_high": [0.3, 0.1]}


def texts_of(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def test_the_forest_plots_each_gain_and_is_saved_for_a_journal(tmp_path):
    figure = gain_forest(
        pd.DataFrame({"site": ["Αθήνα", "b"], **GAINS}), Criterion.built_in("auc"), synthetic=False
    )
    (axes,) = figure.axes
    assert axes.lines[0].get_xdata().tolist() == GAINS["gain"]
    assert [s[:, 0].tolist() for s in axes.collections[0].get_segments()] == [[0, 0.3], [-0.3, 0.1]]
    page = write_page(tmp_path / "page", "", [], [Section("", {"gain": figure})])
    with Image.open(page.parent / "figures" / "gain.png") as image:
        assert (image.width, round(image.info["dpi"][0])) == (3.5 * 300, 300)
    assert "joining" not in (page.parent / "figures" / "gain.svg").read_text()
    assert "<figcaption>Each site" in page.read_text()
    assert "joining" in texts_of(figure)
    assert "Install" not in texts_of(figure)


def test_a_name_gets_a_font_that_has_it_or_the_figure_names_one(monkeypatch):
    monkeypatch.setattr(style, "_font_with", {"北": None, "ก": "STIXGeneral"}.get)
    figure = gain_forest(
        pd.DataFrame({"site": ["北", "ก"], **GAINS}), Criterion.built_in("auc"), synthetic=False
    )
    assert "Install the font Noto Sans CJK." in texts_of(figure)
    assert figure.axes[0].get_yticklabels()[1].get_fontfamily() == ["DejaVu Sans", "STIXGeneral"]


@pytest.mark.slow
def test_the_roc_curves_are_each_models_and_the_report_fits_a_phone(tmp_path):
    source = write_clinic(tmp_path, ("benign", "malignant"), "ab", 80)
    run = fedlens.train(tiny_params(source, {"data.split.test": 0.4}))
    comparison = fedlens.compare(run)
    axes = performance.gains(fedlens.evaluate(run)).items["roc-by-site"].axes[1]
    curves, labels = axes.lines[1:], [text.get_text() for text in axes.get_legend().get_texts()]
    assert len({curve.get_linestyle() for curve in curves}) == len(axes.collections) == 3
    for role, curve, label, band in zip(
        comparison.roles, curves, labels, axes.collections, strict=True
    ):
        rows = comparison.predictions[role].query("site == 'b'")
        expected = roc_curve(
            rows["label"] == "malignant", rows["p_malignant"], drop_intermediate=False
        )
        np.testing.assert_allclose(curve.get_data(), expected[:2])
        assert label.startswith(f"{role}: {comparison.table[role][1]:.2f} (")
        assert band.get_paths()[0].contains_point((0.3, min(np.interp(0.3, *expected[:2]), 0.99)))

    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=["--no-sandbox"])
        page = chromium.new_page(viewport={"width": 390, "height": 800})
        page.goto(fedlens.write_report(run).as_uri())
        spilling = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).length"
        assert page.eval_on_selector_all("html, .rows", spilling) == 0
        inches = "f => f.querySelector('img').width / f.style.getPropertyValue('--inches')"
        assert (
            min(page.evaluate(f"[...document.querySelectorAll('figure')].map({inches})")) * 8 / 72
            > 11
        )


def test_a_new_report_keeps_what_a_person_has_written(tmp_path):
    def write(text):
        sections = [Section("Methods", {"text": text})]
        write_page(tmp_path / "report", "A title", [], sections, sections)
        return {file.name: file.read_bytes() for file in (tmp_path / "report").glob("paper*")}

    assert write("first").keys() == write("second").keys() == {"paper.docx", "paper.tex"}
    for name in ("paper.tex", "paper-v2.docx"):
        (tmp_path / "report" / name).write_text(f"mine: {name}")
    drafts = write("third")
    assert len(drafts) == 4
    assert {b"mine: paper.tex", b"mine: paper-v2.docx"} < {*drafts.values()}
    assert b"third" in drafts["paper.tex"]
    assert write("fourth").keys() == drafts.keys()
