"""A study of masks, from its folders to its report and the masks that it draws."""

import re

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import fedlens
from fedlens.deploy.site.check import check
from fedlens.deploy.site.folder import SiteFolder
from fedlens.errors import DataError, FederationError, ModelError, ParamsError
from fedlens.experiments.auto import SiteSummary, choose
from tests.helpers import (
    DECODER,
    MASKS,
    cohort_of,
    command,
    mask_params,
    simulated,
    sweep,
    write_outlines,
)
from tests.local_sites import WITHOUT_DP, LocalSites

RIDGE = {"train.strategy": "closed_form"}


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


@pytest.mark.parametrize("head", [DECODER | {"train.fine_tune.epochs": 1}, RIDGE])
def test_predict_writes_the_masks_that_were_scored(tmp_path, head):
    run = fedlens.train(mask_params(tmp_path, head, values=(1, 2), empty=5))
    assert (run.bundle.outcome.kind, run.bundle.classes) == ("mask", ("1", "2"))
    assert run.metrics["test/dice"] > 0.7
    rows = run.predictions.query("client == 'a' and label != 'none'")
    client = "a" if run.bundle.clients else None
    served = fedlens.predict(run, rows["path"], client, masks="drawn")
    for row, file in zip(rows.itertuples(), served["mask"], strict=True):
        true, drawn = pixels(row.masks), pixels(file)
        assert row.dice_2 == pytest.approx(dice(true == 2, drawn == 2), abs=0.01)
    [found] = fedlens.locate(run, row.path, client)
    np.testing.assert_array_equal(found > 0.5, drawn > 0)


@pytest.mark.figures
def test_auto_gives_each_site_a_verdict_and_a_report_without_patients(tmp_path):
    run = fedlens.train(mask_params(tmp_path, DECODER | {"train.strategy": "auto"}, empty=6))
    assert (run.params.model.features, run.bundle.clients) == (("patches",), ("a", "b"))
    table = fedlens.compare(run).table.set_index("site")
    own = run.predictions.query("split == 'test' and client == 'b'")["dice"].mean()
    assert table.loc["b", "federated"] == pytest.approx(own)
    assert table.loc["b", "gain"] == pytest.approx(own - table.loc["b", "alone"])
    page = (file := fedlens.write_report(run)).read_text()
    assert "Its Dice is" in page
    assert "AUC" not in re.sub("An attack tells.*", "", page.partition("Privacy</h2>")[0])
    assert not list(file.parent.rglob("cases*"))
    assert [(file.parent / path).exists() for path in re.findall(r'src="(\.\.[^"]+)', page)] == [
        True
    ] * 2
    titles = [case.title for case in fedlens.evaluate(run).cases["b"]]
    worst = run.predictions.query("split == 'test' and client == 'b'")["dice"].min()
    assert titles[2] == f"worst: Dice {worst:.2f}"
    attacks = fedlens.audit_membership(run).attacks
    assert "a site's train: decoder" in set(attacks["target"])
    elsewhere = fedlens.validate(run, write_outlines(tmp_path / "c", 8, seed=9))
    assert elsewhere.predictions["dice"].mean() > 0.7
    with pytest.raises(ModelError, match="start_from"):
        fedlens.adapt(run, tmp_path / "c")


def test_few_masks_are_tested_in_folds_and_the_ridge_head_is_attacked(tmp_path):
    sites = {"data": {"sites": {"a": write_outlines(tmp_path / "a", 20, values=(1, 2))}}}
    plain = {key: value for key, value in MASKS.items() if "split" not in key}
    run = fedlens.train(fedlens.load_params(sites, plain | {"data.partition.kind": "site"}))
    assert (run.params.model.features, run.params.train.gram_matrices) == (("lesion",), False)
    assert run.out_of_fold.query("split == 'test'")["image_id"].nunique() == 20
    assert "gradient" in set(fedlens.audit_membership(run).attacks["method"])


def write_volumes(root, count=10, shape=(30, 40, 6)):
    """They are stored mirrored, with oblong voxels, and have a box of each of two labels."""
    rng, affine = np.random.default_rng(0), np.diag([-0.8, 0.5, 4, 1])
    for number in range(count):
        mask, (x, y) = np.zeros(shape, np.uint8), rng.integers(2, 6, 2)
        mask[x : x + 12, y : y + 14, 1:4], mask[x + 10 : x + 22, y + 18 : y + 32, 2:5] = 1, 4
        image = rng.normal(300, 25, shape) + 500 * (mask == 1) - 250 * (mask == 4)
        for folder, values in (("images", image.astype(np.float32)), ("labels", mask)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, affine), root / folder / f"v{number}.nii.gz")
    return root


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"),
        ("{}.nii", "{}_seg.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("{}/imaging.nii.gz", "{}/segmentation.nii.gz"),
    ],
)
def test_volumes_find_their_masks_as_public_sets_name_them(tmp_path, image, mask):
    source = write_volumes(tmp_path / "source", 6)
    for number in range(6):
        for folder, name in (("images", image), ("labels", mask)):
            (file := tmp_path / "a" / name.format(f"00{number}")).parent.mkdir(0o777, True, True)
            nibabel.save(nibabel.load(source / folder / f"v{number}.nii.gz"), file)
    cohort = cohort_of(tmp_path / "a", {"data.partition.kind": "site"})
    assert (len(cohort.manifest), cohort.classes) == (6, ("1", "4"))
    for row in cohort.manifest.itertuples():
        assert row.masks.endswith(mask.format(re.findall(r"00\d", row.path[-21:])[0]))


@pytest.mark.parametrize("head", [DECODER, {"train.gram_matrices": True}])
def test_volumes_are_scored_whole_in_millimetres_and_written_as_nifti(tmp_path, head):
    from monai.metrics import compute_hausdorff_distance
    from torch import tensor

    sites = {"data": {"sites": {"a": write_volumes(tmp_path / "a")}}}
    more = {"data.partition.kind": "site", "data.image.most_frames": 4}
    run = fedlens.train(fedlens.load_params(sites, MASKS | head | more))
    assert 0 <= fedlens.audit_membership(run).metrics["auc"] <= 1
    row = run.predictions.iloc[0]
    drawn = nibabel.load(fedlens.predict(run, row["path"], masks="drawn")["mask"].item())
    true = nibabel.load(row["masks"])
    np.testing.assert_array_equal(drawn.affine, true.affine)
    pair = [one.get_fdata() == 4 for one in (drawn, true)]
    assert row["dice_4"] == pytest.approx(dice(*pair), abs=0.01)
    assert row["dice"] > 0.5
    options = {"include_background": True, "percentile": 95, "spacing": (0.8, 0.5, 4.0)}
    distance = compute_hausdorff_distance(*(tensor(one)[None, None] for one in pair), **options)
    assert row["hd95_mm_4"] == pytest.approx(distance.item(), abs=0.01)


STRATEGIES = [
    {"privacy.dp.noise_multiplier": 0.05, "train.batch_size": 6, "train.local_epochs": 3},
    {"privacy.secure_aggregation": True},
    *({"train.strategy": name} for name in ("fedprox", "ditto", "fedmri", "median", "fedbn")),
]


@pytest.mark.parametrize("more", sweep(STRATEGIES, 4))
def test_each_way_of_training_in_rounds_learns_masks(tmp_path, more):
    result, _ = simulated(mask_params(tmp_path, DECODER | {"data.target.kind": "mask"} | more))
    assert result.predictions["dice"].mean() > 0.6


def real_sites(tmp_path, monkeypatch, policy):
    sites = LocalSites(tmp_path, monkeypatch)
    for seed, name in enumerate("ab"):
        sites.sources[name] = write_outlines(tmp_path / name, 40, seed, values=(1, 2))
        tree = {"name": name, "data": {"path": sites.sources[name]}, "policy": WITHOUT_DP | policy}
        sites.join(SiteFolder.create(tmp_path / f"site-{name}", tree, sites.folder.invitation))
    return sites


@pytest.mark.parametrize(
    ("policy", "head", "features"),
    [
        ({}, {}, "lesion"),
        ({"exact_updates": True}, DECODER | {"train.strategy": "auto"}, "patches"),
    ],
)
def test_real_sites_give_the_dice_of_their_simulation(
    tmp_path, monkeypatch, policy, head, features
):
    sites = real_sites(tmp_path, monkeypatch, policy)
    study = MASKS | head | {"data.target.kind": "mask", "deployment.rejoin": 0}
    real = sites.run_params(None, study)
    assert (real.secure, real.params.model.features) == (True, (features,))
    study |= {"model.features": ["lesion"]} if features == "lesion" else {}
    twin = fedlens.train(fedlens.load_params({"data": {"sites": sites.sources}}, study))
    for name in ("test/dice", "test/dice_2", "site/b/test/dice", "test/lesions_missed"):
        assert real.metrics[name] == pytest.approx(twin.metrics[name], abs=0.01)
    gains = (fedlens.compare(run).table["gain"] for run in (real, twin))
    np.testing.assert_allclose(*gains, atol=0.02)
    assert "Test Dice with" in fedlens.write_report(real).read_text()


def test_real_sites_train_a_decoder_only_with_noise_or_by_their_leave(tmp_path, monkeypatch):
    sites, study = real_sites(tmp_path, monkeypatch, {}), MASKS | {"deployment.rejoin": 0}
    with pytest.raises(FederationError, match=r"set data\.target\.kind=mask"):
        sites.run_params(None, study)
    study |= {"data.target.kind": "mask", "train.rounds": 2}
    with pytest.raises(FederationError, match="exact_updates"):
        sites.run_params(None, study)
    run = sites.run_params(None, study | {"privacy.dp.epsilon": 4})
    assert run.bundle.privacy.epsilon <= 4
    assert 0 <= run.metrics["test/dice"] <= 1


@pytest.mark.parametrize(
    ("images", "side", "more", "expected"),
    [
        (8, 500, {}, ("closed_form", 336, False)),
        (600, 500, {}, ("fedavg", 336, True)),
        (9000, 500, {}, ("fedavg", 224, True)),
        (600, 50, {"train.auto.goal": "new_site"}, ("fedavg", 168, False)),
        (8, 500, {"privacy.dp.epsilon": 4}, ("fedavg", 336, False)),
    ],
)
def test_auto_chooses_the_head_the_size_and_whether_sites_train_on(images, side, more, expected):
    params = fedlens.load_params({"data": {"sites": {"a": "."}, "target": {"kind": "mask"}}}, more)
    sites = [SiteSummary(images=images, accelerated=False, side=side)] * 2
    chosen, choice = choose(params, sites, are_sites=True)
    assert (chosen.train.strategy, chosen.data.image.size, chosen.train.fine_tunes) == expected
    assert choice.asked(chosen) == params


def test_settings_that_masks_cannot_have_are_refused(tmp_path):
    for more in ({"train.strategy": "borrow"}, {"model.freeze": "none"}):
        with pytest.raises(ParamsError, match="a study of masks cannot have"):
            fedlens.train(mask_params(tmp_path, more, count=6))


def test_colours_are_labels_and_sites_must_agree_on_them(tmp_path):
    params = mask_params(tmp_path, count=8, values=((255, 0, 0), (0, 255, 0)))
    assert fedlens.prepare(params).classes == ("green", "red")
    write_outlines(tmp_path / "b", 8, seed=1)
    with pytest.raises(DataError, match="different labels"):
        fedlens.prepare(params)
    joined = fedlens.load_params(params, {"data.target.kind": "mask", "data.classes": ["lesion"]})
    assert set(fedlens.prepare(joined).manifest["label"]) == {"lesion"}


def test_an_image_without_a_mask_is_not_taken_for_healthy(tmp_path):
    params = mask_params(tmp_path, count=8)
    (tmp_path / "a" / "masks" / "3.png").unlink()
    with pytest.raises(DataError, match="no mask"):
        fedlens.prepare(params)


def write_frames(folder, kinds, each, drift):
    """Smooth scenes, numbered in a row. With a drift, each frame follows from the one before."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for kind in range(kinds):
        scene = rng.normal(size=(48, 48))
        for number in range(each):
            frame = scene + rng.normal(size=scene.shape) * (drift or 0.5)
            scene = frame if drift else scene
            smooth = ndimage.gaussian_filter(frame, 3)
            image = Image.fromarray(
                (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)
            )
            image.save(folder / f"{kind * each + number + 1}.png")


def test_frames_of_a_video_stay_together_and_pictures_sorted_by_kind_do_not(tmp_path):
    from fedlens.data.audit.duplicates.videos import video_keys
    from fedlens.data.images.scan import Sketches
    from fedlens.storage.cache import Cache

    write_frames(tmp_path / "x" / "ill", 6, 15, drift=0.7)
    write_frames(tmp_path / "x" / "well", 12, 33, drift=0)
    rows = cohort_of(tmp_path / "x", {"data.duplicates": "exact"}).manifest
    assert rows["group"].is_unique
    keys = video_keys(rows.assign(together=None, blank=False), Sketches(None, Cache(1)))
    ill = rows[rows["label"] == "ill"]
    video = (ill["path"].str.extract(r"(\d+)\.png")[0].astype(int) - 1) // 15
    assert (pd.crosstab(video, keys[ill.index]).max(axis=1) >= 10).all()
    assert 6 <= keys.nunique() <= 8
    assert keys.drop(ill.index).isna().all()


@pytest.mark.real_data
def test_clinicdbs_videos_are_found(real_data):
    cohort = fedlens.prepare(
        fedlens.load_params({"data": {"sites": {"a": real_data / "cvc-clinicdb"}}})
    )
    rows = cohort.manifest
    groups = rows["group"].set_axis(rows["path"].str.extract(r"(\d+)\.\w+$")[0].astype(int))
    assert 15 <= groups.nunique() <= 40  # Bernal et al. 2015 name 29 sequences.
    assert (groups.sort_index() == groups.sort_index().shift()).mean() > 0.93
    assert any("video(s)" in finding for finding in cohort.audit.findings)


@pytest.mark.slow
def test_the_notebooks_run_on_a_folder_of_images_and_masks(tmp_path):
    settings = [f"{key}={value}" for key, value in (MASKS | RIDGE).items()]
    words = ["--data", write_outlines(tmp_path / "a", 20), "--set", " ".join(settings)]
    done = command("run", "train", *words)
    assert done.returncode == 0, done.stderr
    assert "Test Dice with 95% intervals" in done.stdout
    assert "Draw masks: fedlens predict" in done.stdout


def test_studies_judge_an_inferred_target_by_dice(tmp_path):
    brief = {"train.rounds": 1}
    cells = {"ablation.axes": {"train.strategy": ["closed_form", "fedavg"]}, "ablation.seeds": [0]}
    study = fedlens.ablate(fedlens.plan_study(mask_params(tmp_path, brief | cells, count=12)))
    assert study.results["test/dice"].between(0, 1).tolist() == [True, True]
    tuning = {"tuning": {"space": {"train.lr": {"low": 0.001, "high": 0.01}}, "trials": 1}}
    search = fedlens.tune(mask_params(tmp_path, brief | tuning, count=12))
    assert search.best_params.train.select_metric == "dice_of_all"


@pytest.mark.parametrize("kind", ["mask", "classes"])
def test_a_sites_check_shows_what_auto_would_ask_for(tmp_path, monkeypatch, kind):
    home = real_sites(tmp_path, monkeypatch, {}).homes["a"]
    if kind == "classes":
        home = LocalSites(tmp_path / "other", monkeypatch, WITHOUT_DP).add("c").homes["c"]
    said = "\n".join(check(home, None, MASKS | {"data.target.kind": kind}))
    assert ("(lesion_heads)" if kind == "mask" else "(own_heads)") in said
    assert "(train)" not in said
