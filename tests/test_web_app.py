"""The exported web app in Chromium, at the size of a phone."""

import json
import os
import shutil
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fedlens
from fedlens.data.images.decode import fit_square
from fedlens.params.data import Image as ImageSettings
from tests.helpers import DECODER, LESION, REPOSITORY, mask_params, tiny_params, write_lesions

pytestmark = pytest.mark.export
LABELS = {"cancer": "Suspicious", "non-cancer": "<i>Non-Suspicious</i>"}
ORIENTATION = 0x0112
DROP_THE_MODEL = "async () => (await caches.open((await caches.keys())[0])).delete('model.onnx')"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        phone = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
        page = browser.new_context(**phone, device_scale_factor=2).new_page()
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextmanager
def served(folder):
    """Its address, and the requests that reach it."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code, *_):
            requests.append((self.command, self.path, self.headers["Content-Length"], code))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def pick(page, path):
    page.wait_for_selector("#picker:enabled", state="attached")
    page.set_input_files("#picker", path)
    page.wait_for_selector("#picker:enabled", state="attached")
    return [bar.evaluate("bar => bar.value") for bar in page.locator("#result progress").all()]


def photograph(page, name):
    if folder := os.environ.get("FEDLENS_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def oral_photos(root, folder):
    """Some as they are, one on its side with EXIF to right it, and one of 12 megapixels."""
    photos = sorted(root.rglob("*.jp*g"))[3::32]
    with Image.open(photos[0]) as first, Image.open(photos[-1]) as last:
        (exif := Image.Exif())[ORIENTATION] = 6
        first.convert("RGB").rotate(90, expand=True).save(folder / "turned.jpg", exif=exif)
        last.convert("RGB").resize((4000, 3000)).save(folder / "large.jpg", quality=92)
    return [*photos, folder / "turned.jpg", folder / "large.jpg"]


@pytest.mark.real_data
def test_real_photos_get_pythons_probabilities_also_offline(page, real_data, tmp_path):
    root = real_data / "oral-lips-tongue"
    overrides = {"data.sites": {"photos": root}, "data.split.val": 0.4, "data.duplicates": "exact"}
    overrides |= {"train.rounds": 3, "train.stages": [], "data.augment.recipe": "none"}
    overrides |= {"model.standardize": True, "export.labels": LABELS, "export.images": 5}
    run = fedlens.train(fedlens.load_params(REPOSITORY / "params/oral-cpu.yaml", overrides))
    fedlens.calibrate(run, {"evaluate.calibration": {"warm_up": "never", "sensitivity": 0.9}})
    exported = fedlens.export_model(run, {"export.formats": ["web"]})
    assert exported.failures == {}
    expected = fedlens.predict(run.run_id, oral_photos(root, tmp_path))
    assert expected["prediction"].nunique() == 2

    def examine_all():
        for row in expected.to_dict("records"):
            found = pick(page, row["path"])
            assert found == pytest.approx([row["p_cancer"], row["p_non-cancer"]], abs=0.02)
            assert page.get_attribute("#result", "data-status") == row["status"]
            if row["status"] == "ok":
                assert page.inner_text("#label") == LABELS[row["prediction"]]
                assert page.is_visible("#heat") == (row["prediction"] == "cancer")
            print(f"{abs(found[0] - row['p_cancer']):.5f} off for {Path(row['path']).name}")

    asked = []
    page.context.on("request", lambda request: asked.append((request.url, request.post_data)))
    with served(exported.folder) as (address, requests):
        page.goto(f"{address}/web/")
        page.wait_for_selector("text=Ready to work offline")
        page.evaluate(DROP_THE_MODEL)
        page.reload()
        page.wait_for_selector("text=Ready to work offline")
        photograph(page, "start")
        devtools = page.context.new_cdp_session(page)
        faults = devtools.send("Page.getInstallabilityErrors")["installabilityErrors"]
        assert {fault["errorId"] for fault in faults} <= {"in-incognito"}
        assert devtools.send("Page.getAppManifest")["errors"] == []
        before = len(asked)
        examine_all()
        assert len(asked) == before
    photograph(page, "result")
    assert "not a diagnosis" in page.inner_text("header")
    pick(page, expected.query("status == 'ok'")["path"].iloc[0])
    assert page.inner_text("#kind") == "Calibrated probability"
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.context.set_offline(True)  # And the server is gone.
    page.reload()
    examine_all()
    (text := tmp_path / "notes.jpg").write_text("not a picture")
    pick(page, text)
    assert page.inner_text("#message").startswith("That file is not a photo")
    assert page.is_hidden("#result")
    photograph(page, "not-a-photo")

    files = {"/web/", *(f"/web/{file.name}" for file in (exported.folder / "web").iterdir())}
    assert {(kind, path in files, length) for kind, path, length, _ in requests} == {
        ("GET", True, None)
    }
    assert [code for _, path, _, code in requests if path == "/web/export.json"].count(200) == 1
    remote = [(url, data) for url, data in asked if not url.startswith("blob:")]
    assert {(url.removeprefix(address) in files, data) for url, data in remote} == {(True, None)}


@pytest.mark.parametrize(
    ("fit", "suffix"),
    [*((fit, "png") for fit in ("resize", "pad", "crop", "center")), ("pad", "webp")],
)
def test_the_browser_fits_a_picture_as_python_does(page, tmp_path, fit, suffix):
    shutil.copy(REPOSITORY / "src/fedlens/export/web/square.js", tmp_path)
    rng = np.random.default_rng(0)
    shapes = [(601, 233, 3), (13, 21, 3), (25, 64, 4), (32, 32, 3), (40, 50, 3), (233, 601, 3)]
    script = """async ([name, fit]) => {
        const { readPhoto } = await import("./square.js");
        return [...(await readPhoto(await (await fetch(name)).blob(), 32, fit)).square];
    }"""
    with served(tmp_path) as (address, _):
        page.goto(address)
        for number, shape in enumerate(shapes * 2):
            (exif := Image.Exif())[ORIENTATION] = number % 8 + 1
            file = tmp_path / f"{number}.{suffix}"
            Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(
                file, exif=exif, lossless=True
            )
            found = np.reshape(page.evaluate(script, [file.name, fit]), (32, 32, 4))[..., :3]
            expected = fit_square(fedlens.load_image(file), ImageSettings(size=32, fit=fit))
            assert np.abs(found - expected).max() <= 2 * (shape[2] == 4), (shape, number)


def test_each_answer_has_pythons_status_its_text_and_the_outline(page, tmp_path):
    texts = {"too_dark": "Zu <b>dunkel</b>.", "cannot_judge": "Kein Urteil"}
    more = {"export": {"formats": ["web"], "texts": texts, "language": "de", "images": 5}}
    more |= {"data.relabel": {"benign": "healthy"}}
    run = fedlens.train(tiny_params(write_lesions(tmp_path / "x", each=60), LESION | more))
    exported, good = fedlens.export_model(run), run.predictions.query("split == 'test'")["path"]
    pixels = fedlens.load_image(good.iloc[0])
    bad = {"dark": pixels // 10, "small": pixels[::5, ::5], "blue": pixels * np.uint8([0, 1, 1])}
    for name, picture in bad.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 16).save(tmp_path / "deep.png")
    expected = fedlens.predict(run, [*good, *(tmp_path / f"{name}.png" for name in bad)])
    assert set(expected["status"]) == {"ok", "unsure", "unfamiliar", "poor_quality"}
    with served(exported.folder / "web") as (address, _):
        page.goto(address)
        for row in expected.itertuples():
            pick(page, row.path)
            shown = page.locator("#result").evaluate("result => ({ ...result.dataset })")
            assert shown == {"status": row.status, "reason": row.reason}
            assert page.is_visible("#scores") == (row.status == "ok")
            photograph(page, row.reason or row.prediction)
        pick(page, tmp_path / "dark.png")
        assert page.inner_text("#label") == "Kein Urteil"
        assert page.inner_text("#next").startswith("Zu <b>dunkel</b>.")

        clear = expected.query("status == 'ok' and prediction == 'healthy'")["path"].iloc[0]
        pick(page, clear)
        assert page.inner_text("#label") == "No finding"
        assert "does not mean healthy" in page.inner_text("#next")
        assert not any(map(page.is_visible, ("#heat", "#outline", "#result.referral")))

        ill = expected.query("status == 'ok' and prediction == 'malignant'")["path"].iloc[0]
        bars = pick(page, ill)
        assert page.inner_text("#result.referral #label") == "Suspicious for malignant"
        page.check("#show-heat")
        assert page.is_visible("#heat")
        assert page.is_visible("#longest-bar") == (bars[0] > bars[1])
        script = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
        line = np.reshape(page.locator("#outline").evaluate(script), (96, 96, 4))[..., 3] > 0
        inside = np.array(Image.fromarray(fedlens.locate(run, ill)[0]).resize((96, 96))) > 0.5
        filled = ndimage.binary_fill_holes(line)
        assert (filled & inside).sum() > 0.9 * (filled | inside).sum()

        pick(page, tmp_path / "deep.png")
        assert page.is_hidden("#result")
        assert "Pick a JPEG" in page.inner_text("#message")


@pytest.mark.release
def test_an_update_is_whole_or_not_at_all(page, images, tmp_path):
    apps, photo = [], next(images.rglob("*.png"))
    for seed in (0, 1):
        more = {"seed": seed, "export": {"formats": ["web"], "title": f"v{seed}", "images": 1}}
        run = fedlens.train(tiny_params(images, more))
        folder = fedlens.export_model(run).folder / "web"
        about = json.loads((folder / "export.json").read_text())
        apps.append((folder, about, fedlens.predict(run, photo)["p_benign"][0]))
    (old, *_), (new, *_) = apps
    assert abs(apps[0][2] - apps[1][2]) > 0.002

    def shows(page, version):
        _, about, probability = apps[version]
        assert pick(page, photo)[0] == pytest.approx(probability, abs=5e-4)
        assert page.inner_text("#title") == about["title"]
        assert page.inner_text("#version") == f"Model {about['id']} of {about['date']}"

    with served(host := shutil.copytree(old, tmp_path / "host")) as (address, _):
        page.goto(address)
        page.wait_for_selector("text=Ready to work offline")
        time.sleep(1)  # The server tells files apart by the second.
        for name in ("worker.js", "model.onnx"):
            shutil.copyfile(new / name, host / name)
        page.reload()
        page.wait_for_selector("text=A new version is incomplete")
        page.reload()
        shows(page, 0)
        photograph(page, "incomplete")

        stranger = page.context.browser.new_context().new_page()
        stranger.goto(address)
        stranger.wait_for_selector("text=is being replaced")
        assert stranger.is_disabled("#picker")

        shutil.copyfile(new / "export.json", host / "export.json")
        shutil.copyfile(new / "manifest.json", host / "manifest.json")
        page.reload()
        page.wait_for_selector("text=A new version is ready")
        shows(page, 0)
        page.click("#use-update")
        page.wait_for_selector("text=The model has been updated")
        shows(page, 1)
    page.context.set_offline(True)
    page.reload()
    shows(page, 1)


def test_a_model_of_masks_draws_pythons_outlines(page, tmp_path):
    params = mask_params(tmp_path, DECODER, values=(1, 2), empty=5, shape=(96, 96))
    run = fedlens.train(params)
    exported = fedlens.export_model(run, {"export.labels": {"1": "Left", "2": "Right"}})
    assert (exported.checks["file"].tolist(), exported.failures) == (["model.onnx"], {})
    assert "one map over the square" in (exported.folder / "MODEL_CARD.md").read_text()
    answers = fedlens.predict(run, tmp_path / "a" / "images", masks="drawn").query("status == 'ok'")
    drawn, empty = (answers.query(f"prediction == '{said}'").iloc[0] for said in ("1|2", "none"))
    with served(exported.folder) as (address, _):
        page.goto(f"{address}/web/")
        assert pick(page, drawn["path"]) == []
        assert page.inner_text("#label") == "Left, Right"
        script = "c => [...c.getContext('2d').getImageData(0, 0, 96, 96).data]"
        edge = np.reshape(page.locator("#outline").evaluate(script), (96, 96, 4))[..., 3] > 0
        photograph(page, "masks")
        pick(page, empty["path"])
        assert (page.inner_text("#label"), page.is_hidden("#outline")) == ("No finding", True)
    with Image.open(drawn["mask"]) as file:
        regions = [np.array(file) == label for label in (1, 2)]
    expected = np.any([one & ~ndimage.binary_erosion(one) for one in regions], axis=0)
    assert (edge != expected).sum() < 0.05 * expected.sum()
