"""Under DP, all that a model holds of its validation patients goes through noise."""

import json

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_sigma_gaussian
from scipy.special import softmax

import fedlens
from fedlens.experiments.calibration import Fit
from fedlens.experiments.private_scores import simulated_release
from fedlens.experiments.rules import NumberRules
from fedlens.metrics.from_rows import RowScores
from fedlens.models.bundle import Guarantee
from fedlens.params.evaluate import Evaluate
from fedlens.privacy.held_out import BINS, SHARES, Bins, HeldOutNoise, fit_anywhere
from fedlens.storage.array_files import read_arrays
from fedlens.targets.classes import Classes
from fedlens.targets.number import Number
from tests.helpers import tiny_params, write_class_folders, write_image


def noise_at(epsilon, secret="secret"):
    return HeldOutNoise(Guarantee(epsilon, 1e-5, "group", True), secret)


def test_all_releases_together_are_one_gaussian_mechanism_at_the_stated_epsilon():
    deviations = np.array([noise_at(2).added(name, np.zeros(20_000)).std() for name in SHARES])
    assert (deviations**-2).sum() ** -0.5 == pytest.approx(get_sigma_gaussian(2, 1e-5), rel=0.01)


def test_no_patient_moves_a_release_by_more_than_its_noise_allows(monkeypatch):
    monkeypatch.setattr(HeldOutNoise, "added", lambda _, name, exact, by=1: exact / by)
    rng, noise = np.random.default_rng(0), noise_at(1)
    bins, groups, labels = (rng.integers(n, size=(60, 4)) for n in (BINS, 12, 3))

    def released(kept):
        own = (bins[kept, 0], groups[kept, 0], labels[kept, 0], 3)
        wide = noise.side_by_side("quality", bins[kept], groups[kept, 0])
        return noise.histograms("scores", *own)["scores"], wide["quality"]

    for group in range(12):
        for whole, rest in zip(released(slice(None)), released(groups[:, 0] != group), strict=True):
            assert 0 < np.linalg.norm(whole - rest) <= 1 + 1e-9


@pytest.mark.parametrize(("epsilon", "least", "most"), [(4, 0.27, 0.36), (0.02, 1, 9)])
def test_a_normal_law_comes_back_and_under_much_noise_it_is_wide(epsilon, least, most):
    values, bins = np.random.default_rng(0).normal(4, 0.3, 400), Bins(0, 5.6)
    found = noise_at(epsilon).side_by_side("quality", bins.of(values)[:, None], np.arange(400))
    law = fit_anywhere(found["quality"][0], found["quality_facts"], bins)
    assert least < law.deviation < most
    assert abs(law.mean - 4) < law.deviation


@pytest.mark.parametrize("classes", [("no", "yes"), ("no", "other", "yes")])
def test_the_noisy_threshold_reaches_its_aim_and_the_temperature_is_found(classes):
    def scored(rng, count):
        labels = rng.integers(len(classes), size=count)
        logits = rng.normal(size=(count, len(classes))) + np.eye(len(classes))[labels]
        return np.array(classes)[labels], 1.6 * logits  # They are calibrated at a factor of 1.

    params, results = fedlens.example_params(), []
    for seed in range(12):
        labels, logits = scored(rng := np.random.default_rng(seed), 200)
        rows = pd.DataFrame({"label": labels, "group": range(200), "client": [*"ab"] * 100})
        table = Classes(classes).with_scores(rows.assign(split="val"), logits)
        scores = RowScores({"trained": table}, Classes(classes, "yes"), params.evaluate)
        release = simulated_release(scores.target, noise_at(4, str(seed)))
        rule = Fit(scores, params, (), True, release=release).views[None]
        labels, logits = scored(rng, 4000)
        is_found = softmax(rule.logits(logits), axis=1)[:, -1] >= rule.threshold
        results.append([is_found[labels == "yes"].mean(), rule.temperature])
    sensitivity, temperature = np.mean(results, axis=0)
    assert sensitivity == pytest.approx(0.85, abs=0.04)
    assert temperature == pytest.approx(1.6 if len(classes) == 2 else 1, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "closed_form"])
def test_nothing_but_the_noisy_releases_carries_held_out_images_into_the_model(
    strategy, tmp_path, monkeypatch
):
    def fixed(_, name, exact, by=1):
        return np.random.default_rng(0).uniform(0, 3, exact.shape)

    monkeypatch.setattr(HeldOutNoise, "added", fixed)
    rows = fedlens.prepare(tiny_params(write_class_folders(tmp_path / "x", each=40))).manifest
    rows[["path", "label", "split"]].assign(site=rows["client"]).to_csv("m.csv", index=False)
    more = {"train.strategy": strategy, "privacy.dp": {"epsilon": 4, "reproducible": True}}

    def model():
        run = fedlens.train(tiny_params("m.csv", more | {"data.duplicates": "exact"}))
        fedlens.calibrate(run, {"evaluate.calibration.warm_up": "always"})
        description = json.loads((run.model_dir / "model.json").read_text())
        del description["calibration"]["name"]
        arrays, facts = read_arrays(run.model_dir / "limits.safetensors")
        weights = run.bundle.trained_arrays()
        files = sorted(file.name for file in run.model_dir.iterdir())
        return description, facts, files, {k: a.tolist() for k, a in (arrays | weights).items()}

    before = model()
    for number, path in enumerate(rows.loc[rows["split"] != "train", "path"]):
        write_image(tmp_path / path, (9, number), brightness=30 + number)
    assert model() == before


@pytest.mark.slow
def test_calibrating_again_draws_no_new_noise_and_the_key_is_not_shared(images):
    run = fedlens.train(tiny_params(images, {"privacy.dp.epsilon": 4, "data.split.val": 0.3}))
    first, again = (fedlens.calibrate(run).adjustments for _ in range(2))
    assert first == again == fedlens.evaluate(fedlens.load_run(run.run_id)).calibration.adjustments
    secret = json.loads((run.folder / "noise-key.json").read_text())["secret"].encode()
    holders = [f.name for f in run.folder.rglob("*") if f.is_file() and secret in f.read_bytes()]
    assert holders == ["noise-key.json"]


@pytest.mark.parametrize(("patients", "offset"), [(24, 0), (600, -0.7)])
def test_a_number_is_corrected_only_where_the_noise_leaves_enough_patients(patients, offset):
    rng, target = np.random.default_rng(0), Number(("number",))
    true = rng.normal(size=patients)
    rows = pd.DataFrame({"label": true, "prediction": true + rng.normal(0.7, 0.3, patients)})
    rows = rows.assign(group=range(patients), split="val", site="a", client="a")
    scores = RowScores({"trained": rows}, target, Evaluate())
    for seed in range(5):
        params = tiny_params("x", {"privacy.dp": True})
        rules = NumberRules(params, True, simulated_release(target, noise_at(8, str(seed))))
        view = rules.scaled(scores, "trained", "val")
        assert 0.7 / view.temperature + sum(view.offsets) == pytest.approx(0.7 + offset, abs=0.1)
        assert bool(rules.notes) == (not view.rescales) == (patients == 24)


def test_a_class_that_the_noise_outweighs_is_still_weighed_up():
    target, labels = Classes(("a", "b", "c"), None), np.repeat([0, 1, 2], [40, 20, 3])
    rows = pd.DataFrame(0.2 + 0.4 * np.eye(3)[labels], columns=["p_a", "p_b", "p_c"])
    rows = rows.assign(label=np.array(target.classes)[labels], group=rows.index, split="val")
    scores = RowScores({"trained": rows.assign(site="s", client="s")}, target, Evaluate())
    release = simulated_release(target, noise_at(4, "0"))
    fit = Fit(scores, tiny_params("x", {"privacy.dp": True}), [], True, release=release)
    assert "the noise outweighs a class" in fit.notes[0]
    assert not fit.warnings
    assert fit.views[None].priors == pytest.approx([40 / 63, 20 / 63, 3 / 63], abs=0.12)
