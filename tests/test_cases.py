"""One prediction for many images: both eyes, a clip, a volume, a DICOM series."""

import gzip
import shutil
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom.uid import CTImageStorage, generate_uid

import fedlens
from fedlens.data.images import clips
from fedlens.data.images.decode import load_frames
from fedlens.data.images.store import image_refs
from fedlens.errors import DataError, ModelError, ParamsError
from tests.dicom_files import dicom, save
from tests.helpers import OUTCOMES, SOLVED, write_image, write_ward


def study(source, more=None):
    return fedlens.load_params({"data": {"sites": {"a": source}}}, SOLVED | (more or {}))


def write_clip(path, frames, rotation=0, aspect=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as clip:
        stream = clip.add_stream("mpeg4", rate=10, options={"qscale": "2"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.bit_rate, stream.codec_context.sample_aspect_ratio = 10**7, Fraction(aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.uint8(pixels), "gray")))
        clip.mux(stream.encode())
    return path


def write_volume(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def write_series(folder, slices, **header):
    series = generate_uid(entropy_srcs=[folder.parent.name, folder.name, str(header)])
    order = np.random.default_rng(0).permutation(len(slices))
    header = {"Modality": "CT", "SOPClassUID": CTImageStorage, "SeriesInstanceUID": series} | header
    header |= {
        "WindowCenter": 128,
        "WindowWidth": 256,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    }
    for place, (name, pixels) in enumerate(zip(order, slices, strict=True)):
        dataset = dicom(np.uint16(pixels), ImagePositionPatient=[0, 0, 2.5 * place], **header)
        save(dataset, folder / f"IM{name}.dcm")


WRITERS = {
    "clip": lambda path, frames: write_clip(path.with_suffix(".mp4"), frames),
    "volume": lambda path, frames: write_volume(path.with_suffix(".nii.gz"), np.uint8(frames).T),
    "frames": lambda path, frames: save(dicom(np.uint8(frames)), path.with_suffix(".dcm")),
    "series": lambda path, frames: write_series(path, frames, PatientID=path.name),
}
LESION_AT = 4


def write_stacks(root, kind, each=16):
    """Six frames of noise. In an ill patient, one has a bright square. All have a white corner."""
    for number in range(2 * each):
        frames = np.random.default_rng(number).normal(70, 12, (6, 32, 32)).clip(0)
        frames[:, :4, :4], frames[:, -4:, -4:] = 255, 0
        frames[LESION_AT, 6:26, 6:26] += 150 * (number % 2)
        WRITERS[kind](
            root / ("healthy", "tumour")[number % 2] / f"case{number}", frames.clip(0, 255)
        )
    return root


@pytest.mark.parametrize("kind", WRITERS)
def test_a_stack_is_one_case_and_the_frame_with_the_lesion_counts_most(tmp_path, kind):
    root = write_stacks(tmp_path / "data", kind)
    run = fedlens.train(study(root, {"train.gram_matrices": True}))
    assert len(run.manifest) == 32
    assert {len(c.images) for c in image_refs(run.manifest)} == {6}
    assert run.metrics["test/auc"] == 1
    assert run.chosen["model.pooling"] == "best"
    served = fedlens.predict(run, root / "tumour").set_index("path")
    rows = run.predictions.query("label == 'tumour'").set_index("path")
    np.testing.assert_allclose(served["p_tumour"][rows.index], rows["p_tumour"], atol=1e-4)
    assert served["prediction"].tolist() == ["tumour"] * 16
    for row in served.itertuples():
        frame = None if kind == "series" else row.key_frame
        assert fedlens.load_image(row.key_image, frame)[12:20, 12:20].mean() > 180
        assert kind == "series" or frame == LESION_AT


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    return write_ward(tmp_path_factory.mktemp("ward"), patients=80)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_patient_has_the_pooled_features_of_their_images(ward, pooling):
    named = {"data.target.columns": "dark", "train.rounds": 1, "model.pooling": pooling}
    by_image = fedlens.embed(study(ward, named)).groupby("patient")
    by_patient = fedlens.embed(study(ward, named | {"data.case": "patient"})).set_index("patient")
    columns = by_patient.filter(like="feature_").columns
    np.testing.assert_allclose(
        by_patient[columns].sort_index(), by_image[columns].agg(pooling), atol=1e-6
    )


@pytest.mark.slow
def test_patients_train_in_rounds_and_are_predicted_from_a_sheet(ward, tmp_path):
    more = {"data.target": OUTCOMES["ordinal"], "data.case": "patient", "data.covariates": ["age"]}
    run = fedlens.train(study(ward, more | {"train.rounds": 5, "train.lr": 0.01}))
    assert len(run.manifest) == 80
    assert run.metrics["test/kappa"] > 0.5
    rows = run.predictions.set_index("patient")
    served = fedlens.predict(run, ward["path"], sheet=ward["sheet"]).set_index("patient")
    np.testing.assert_allclose(served["p_0"][rows.index], rows["p_0"], atol=1e-4)
    np.testing.assert_allclose(fedlens.predict(run, run.predictions)["p_0"], rows["p_0"], atol=1e-4)
    with pytest.raises(DataError, match="one answer for each patient"):
        fedlens.predict(run, ward["path"])
    with pytest.raises(ModelError, match="where a case has several images"):
        fedlens.export_model(run)
    shutil.copytree(ward["path"], tmp_path / "copy")
    seen = run.manifest.query("split == 'train'")["patient"]
    sheet = pd.read_csv(ward["sheet"]).drop_duplicates("patient", keep="last")
    sheet[sheet["patient"].isin(seen)].to_csv(tmp_path / "seen.csv", index=False)
    copy = {"path": tmp_path / "copy", "sheet": tmp_path / "seen.csv"}
    with pytest.raises(DataError, match="has seen every one"):
        fedlens.validate(run, copy, {"data.skip": ["unmatched"]})
    assert "cases" in fedlens.write_report(run).read_text()


def test_the_maximum_is_chosen_where_one_tile_among_many_shows_the_disease(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for slide in range(40):
        levels = rng.uniform(20, 150) + rng.normal(0, 3, rng.integers(4, 12))
        levels[0] = 240 if slide % 2 else levels[0]
        for tile, level in enumerate(levels):
            write_image(tmp_path / "tiles" / f"{slide}-{tile}.png", (slide, tile), level, (16, 16))
            rows.append((f"{slide}-{tile}.png", f"S{slide}", ("benign", "malignant")[slide % 2]))
    pd.DataFrame(rows, columns=["file", "slide", "label"]).to_csv(
        tmp_path / "tiles.csv", index=False
    )
    source = {"path": tmp_path / "tiles", "sheet": tmp_path / "tiles.csv"}
    run = fedlens.train(study(source, {"data.case": "Slide"}))
    assert len(run.manifest) == 40
    assert run.bundle.network().by_max
    served = fedlens.predict(run, run.predictions.query("label == 'malignant'"))
    assert all(name.endswith("-0.png") for name in served["key_image"])


@pytest.mark.parametrize(
    ("target", "left", "right", "both"),
    [
        ("classes", "benign", "malignant", "malignant"),
        ("ordinal", "10", "2", "10"),
        ("number", "3", "4", 3.5),
        ("multilabel", "a", "b", "a|b"),
    ],
)
def test_a_case_has_the_worst_label_of_its_images(tmp_path, target, left, right, both):
    labels = [left, right] + [left, left, right, right] * 6
    for number in range(len(labels)):
        write_image(tmp_path / "eyes" / f"{number}.png", number)
    rows = [(f"{number}.png", f"P{number // 2}", label) for number, label in enumerate(labels)]
    pd.DataFrame(rows, columns=["file", "patient", "label"]).to_csv(
        tmp_path / "eyes.csv", index=False
    )
    source = {"path": tmp_path / "eyes", "sheet": tmp_path / "eyes.csv"}
    cohort = fedlens.prepare(study(source, {"data.target": target, "data.case": "patient"}))
    assert cohort.manifest.set_index("patient")["label"]["P0"] == both
    if target == "classes":
        with pytest.raises(DataError, match=r"1 case\(s\) have different classes"):
            fedlens.prepare(
                study(source, {"data.case": "patient", "data.relabel": {left: "x", right: "y"}})
            )


def test_a_series_is_thinned_along_the_patient_and_can_stay_apart(tmp_path):
    for number in range(8):
        slices = np.arange(20)[:, None, None] * 10 + np.random.default_rng(number).integers(
            4, size=(20, 16, 16)
        )
        write_series(
            tmp_path / "ct" / "ab"[number % 2] / f"p{number}", slices, PatientID=str(number)
        )
    cohort = fedlens.prepare(study(tmp_path / "ct", {"data.image.most_frames": 4}))
    seen = [
        fedlens.load_image(one.path).min() // 10 for one in image_refs(cohort.manifest)[0].images
    ]
    assert (len(cohort.manifest), seen) == (8, [12, 2, 7, 17])
    assert len(fedlens.prepare(study(tmp_path / "ct", {"data.case": "image"})).manifest) == 160
    with pytest.raises(ParamsError, match="only frozen features are pooled"):
        fedlens.prepare(study(tmp_path / "ct", {"model.freeze": "most"}))


def test_a_volume_shows_as_dicom_does_whichever_way_it_is_stored(tmp_path):
    """DICOM's rows run to the patient's back, and its columns to their left."""
    rng = np.random.default_rng(0)
    slices = rng.integers(-1000, 1000, (5, 12, 18)).astype(np.int16)
    shown = np.rint((slices + 1024.0) / 2047 * 255)
    as_dicom = nibabel.Nifti1Image(slices.T, np.diag([-1.0, -1, 1, 1]))
    for name, order in {"lps": [0, 1, 2], "turned": [2, 0, 1], "flipped": [1, 0, 2]}.items():
        flips = [-1] * 3 if name == "flipped" else [1] * 3
        as_dicom.as_reoriented(np.column_stack([order, flips])).to_filename(
            file := tmp_path / f"{name}.nii"
        )
        frame = 3 if name == "flipped" else 1
        np.testing.assert_allclose(fedlens.load_image(file, frame)[..., 0], shown[1], atol=1)


def test_ct_has_one_window_in_hounsfield_units_and_mr_one_for_the_volume(tmp_path):
    units = np.full((8, 8, 3), -1000.0)
    units[2:6, 2:6] = [40, 240, 1500]
    image = nibabel.Nifti1Image(units, np.eye(4), dtype=np.int16)  # Stored with a slope.
    image.to_filename(ct := tmp_path / "ct.nii")
    assert [fedlens.load_image(ct, n)[4, 4, 0] for n in range(3)] == [133, 157, 255]
    assert [fedlens.load_image(ct, n, (-160, 240))[4, 4, 0] for n in (0, 1)] == pytest.approx(
        [128, 255], abs=1
    )
    mr = write_volume(tmp_path / "mr.nii", units + 1000, np.diag([1.0, 2, 5, 1]))
    assert [fedlens.load_image(mr, n)[8, 4, 0] for n in range(3)] == [106, 126, 255]
    assert fedlens.load_image(mr, 0).shape == (16, 8, 3)


def test_a_volume_is_sliced_as_it_was_scanned(tmp_path):
    values = np.zeros((3, 10, 6), np.uint8)
    values[:, -1, -1] = 200  # At the front, and at the top.
    sagittal = fedlens.load_image(
        write_volume(tmp_path / "knee.nii", values, np.diag([4.0, 1, 1, 1])), 2
    )
    assert sagittal.shape == (6, 10, 3)
    assert sagittal[0, 0, 0] == 255


def test_a_clip_is_upright_with_square_pixels(tmp_path):
    frame = np.zeros((32, 48))
    frame[:16, :16] = 255
    turned = fedlens.load_image(write_clip(tmp_path / "a.mp4", [frame] * 3, rotation=90), 1)
    np.testing.assert_allclose(turned[..., 0], np.rot90(frame), atol=20)
    wide = write_clip(tmp_path / "b.mp4", [frame] * 3, aspect=2)
    assert fedlens.load_image(wide, "middle").shape == (32, 96, 3)
    with pytest.raises(DataError, match="has 3 frames"):
        fedlens.load_image(wide)


def test_a_long_clip_is_read_a_frame_at_a_time(tmp_path, monkeypatch):
    frames = [np.full((64, 64), number % 200) for number in range(1500)]
    for kind in ("clip", "frames"):
        file = WRITERS[kind](tmp_path / kind, frames)
        next(load_frames(file, [0], None))  # The imports take memory too.
        tracemalloc.start()
        levels = [frame.mean() for frame in load_frames(file, [1410, 30, 750], None)]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert levels == pytest.approx([30, 150, 10], abs=2)
        assert peak < 1500 * 64 * 64 / 4
    monkeypatch.setattr(clips, "MOST_FRAMES", 1000)
    with pytest.raises(DataError, match="over the limit of 1,000 frames"):
        fedlens.load_image(tmp_path / "clip.mp4", 0)


def noise(frames=30):
    return np.random.default_rng(0).integers(256, size=(frames, 32, 32), dtype=np.uint8)


def halved(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def huge(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4096, 4096, 4096))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))


def playlist(path):
    Image.new("L", (8, 8)).save(path.with_name(".other.png"))
    path.write_text("ffconcat version 1.0\nfile .other.png\n")


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("bad.mp4", lambda path: halved(write_clip(path, noise())), "damaged"),
        (
            "bad.mov",
            lambda path: halved(write_clip(path, noise(), movflags="faststart")),
            "cut short",
        ),
        ("bad.avi", Path.touch, "damaged"),
        ("bad.mkv", playlist, "no video in a known format"),
        ("bad.nii.gz", lambda path: halved(write_volume(path, noise())), "cut short"),
        ("bad.nii", lambda path: halved(write_volume(path, noise())), "cut short"),
        ("bad.nii", lambda path: path.write_text("notes"), "no NIfTI file"),
        (
            "bad.nii",
            lambda path: write_volume(path, noise().reshape(5, 6, 32, 32)),
            "holds 32 volumes",
        ),
        ("bad.nii.gz", huge, "over the limit of 1 GB"),
    ],
)
def test_a_damaged_or_oversized_file_is_named_once(images, name, write, reason, capfd):
    write(images / "benign" / name)
    with pytest.raises(DataError, match=reason) as caught:
        fedlens.prepare(study(images))
    assert (str(caught.value) + "".join(capfd.readouterr())).count(name) == 1


@pytest.fixture
def by_patient(ward, tmp_path):
    """A model of both eyes and the patient's `height`, and six files of three patients."""
    sheet = pd.read_csv(ward["sheet"]).rename(columns={"age": "height"})
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    more = {"data.target.columns": "risk", "data.case": "patient", "data.covariates": ["height"]}
    run = fedlens.train(study(ward | {"sheet": tmp_path / "sheet.csv"}, more))
    return run, sheet.head(6)[["file", "patient", "height"]]


def test_predict_reads_a_sheet_as_training_does(ward, by_patient, tmp_path):
    run, plain = by_patient
    files = [ward["path"] / name for name in plain["file"]]

    def said(sheet):
        sheet.to_csv(tmp_path / "new.csv", index=False, sep=";")
        return fedlens.predict(run, files, sheet=tmp_path / "new.csv")["p_high"].tolist()

    assert len(expected := said(plain)) == 3
    eyes = {"Left-Fundus": plain["file"][::2].values, "Right-Fundus": plain["file"][1::2].values}
    for sheet in (
        plain.reset_index(names="ID"),
        plain.rename(columns={"patient": "ID"}),
        plain.assign(patient=[1, 1, 1, 1, 2, 2], hospital=[*"AABBAA"]),
        pd.DataFrame(eyes | {"Height": plain["height"][::2].values}),
    ):
        assert said(sheet) == pytest.approx(expected)
    for sheet, message in (
        (plain.assign(patient="unknown"), "one answer for each patient"),
        (plain.assign(patient=range(6)).rename(columns={"patient": "ID"}), "one answer for each"),
        (plain.assign(site=["A", "A", "", "", "B", "B"]), "Some rows have no 'site'"),
        (pd.concat([plain, plain.assign(height=1)]), "rows that disagree"),
    ):
        with pytest.raises(DataError, match=message):
            said(sheet)


def test_series_join_a_sheet_by_patient_and_one_odd_slice_is_no_reason_to_part_them(tmp_path):
    root = write_stacks(tmp_path / "ct", "series", 8)
    rows = [(f"case{n}", ("healthy", "tumour")[n % 2], 40 + n) for n in range(16)]
    pd.DataFrame(rows, columns=["PatientID", "label", "age"]).to_csv("ct.csv", index=False)
    run = fedlens.train(study({"path": root, "sheet": "ct.csv"}, {"data.covariates": ["age"]}))
    served = fedlens.predict(run, root, sheet="ct.csv").set_index("path")
    known = run.predictions.set_index("path")
    assert len(served) == 16
    np.testing.assert_allclose(served["p_tumour"][known.index], known["p_tumour"], atol=1e-4)
    (root / "tumour/case1/IM0.dcm").rename(root / "healthy/case0/odd.dcm")
    with pytest.raises(DataError, match="slices of 1 series differ"):
        fedlens.prepare(study(root))
