import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedlens
from fedlens import FedlensError
from fedlens.experiments.simulation import simulate
from fedlens.models.activations import _in_shuffled_chunks
from fedlens.models.engine import Engine
from fedlens.storage import cache as cache_module
from fedlens.storage.cache import Cache
from fedlens.storage.locations import cache_folder
from tests.helpers import assert_identical, simulated, tiny_params, weights_of, write_image

MOST = {"model.freeze": "most", "train.select": "last"}


def entries():
    return sorted(cache_folder().glob("arrays-v1/*/*"))


def computed(images, overrides=None):
    return simulated(tiny_params(images, overrides))[1].views_computed


@pytest.fixture
def disk_only(monkeypatch):
    monkeypatch.setattr(cache_module, "MEMORY_BYTES", 0)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("freeze", ["none", "early", "partial", "most", "full"])
def test_uncached_cold_and_warm_runs_are_identical(images, backbone, freeze):
    settings = {"model.freeze": freeze, "model.backbone": backbone}
    uncached = weights_of(tiny_params(images, settings | {"runtime.cache_gb": 0}))
    assert entries() == []
    assert_identical(weights_of(tiny_params(images, settings)), uncached)
    warm, engine = simulated(tiny_params(images, settings))
    assert engine.views_computed == 0
    assert_identical(warm.kept[None].checkpoint.arrays, uncached)


def test_no_view_is_computed_twice(images):
    # 24 training images in two views, and 16 held out in one.
    assert computed(images, {"train.rounds": 10}) == 24 * 2 + 16


def test_two_jobs_take_the_same_chunks_in_different_orders():
    orders = [_in_shuffled_chunks(range(803), 8) for _ in range(2)]
    assert orders[0] != orders[1]
    for order in orders:
        chunks = [order[start : start + 8] for start in range(0, 803, 8)]
        assert sorted(chunks) == [list(range(at, min(at + 8, 803))) for at in range(0, 803, 8)]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},  # Other random weights.
        {"data.image.size": 48},
        {"data.image.fit": "pad"},
        {"model.freeze": "most"},
        {"runtime.precision": "mixed"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setting_misses(images, change):
    plain = {"data.augment.recipe": "none"}
    assert (computed(images, plain), computed(images, plain)) == (40, 0)
    # The 8 test images are scored in float32, whatever the training's precision.
    assert computed(images, plain | change) == (32 if "runtime.precision" in change else 40)


@pytest.mark.parametrize("key", ["layer2.0.conv1.weight", "bn1.running_var"])
def test_one_changed_weight_or_buffer_misses(images, key):
    import timm
    import torch

    state = timm.create_model("test_resnet").state_dict()
    settings = {
        "model.weights": "w.pt",
        "model.normalize": "published",
        "data.augment.recipe": "none",
    }
    torch.save(state, "w.pt")
    assert (computed(images, settings), computed(images, settings)) == (40, 0)
    state[key].view(-1)[0] += 1e-3
    torch.save(state, "w.pt")
    assert computed(images, settings) == 40


def test_a_changed_image_misses_even_with_its_old_size_and_date(images, monkeypatch):
    monkeypatch.setattr(cache_module, "SETTLE_SECONDS", 0)
    plain = {"data.augment.recipe": "none"}
    path = write_image(images / "benign" / "plain.bmp", seed=1)
    before = path.stat()
    assert computed(images, plain) == 41
    write_image(path, seed=2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert computed(images, plain) == 1


def test_an_image_that_changes_mid_run_does_not_poison_the_cache(images):
    params = tiny_params(images, {"runtime.cache_gb": 0})
    cohort = fedlens.prepare(params)
    write_image(Path(cohort.manifest["path"][0]), seed=99)
    with pytest.raises(FedlensError, match="changed during the run"):
        simulate(params, cohort, Engine(params, 2))


@pytest.mark.usefixtures("disk_only")
def test_a_cap_below_the_working_set_is_kept_and_changes_nothing(images, capsys):
    capped = weights_of(tiny_params(images, MOST | {"runtime.cache_gb": 5e-5}))
    assert 0 < sum(path.stat().st_size for path in entries()) <= 50_000
    # Once while preparing and once while training, not for each entry.
    assert capsys.readouterr().out.count("Nothing more is added to the cache") == 2
    assert_identical(capped, weights_of(tiny_params(images, MOST)))


def truncate():
    for path in entries()[::2]:
        path.write_bytes(path.read_bytes()[:-7])


def corrupt():
    for path in entries()[::2]:
        path.write_bytes(b"\x7f" * 8 + path.read_bytes()[8:])


def delete():
    shutil.rmtree(cache_folder())


@pytest.mark.usefixtures("disk_only")
@pytest.mark.parametrize("damage", [truncate, corrupt, delete])
def test_damage_before_and_during_a_run_changes_nothing(images, damage):
    params = tiny_params(images, MOST)
    expected, cohort = weights_of(params), fedlens.prepare(params)
    damage()
    engine = Engine(params, 2)
    outcome = simulate(params, cohort, engine, on_round=lambda _: damage())
    assert engine.views_computed > 0
    assert_identical(outcome.kept[None].checkpoint.arrays, expected)


def test_a_cache_that_cannot_be_written_is_reported_and_changes_nothing(
    images, tmp_path, monkeypatch, capsys
):
    expected = weights_of(tiny_params(images))
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDLENS_CACHE", str(tmp_path / "file" / "cache"))
    assert_identical(weights_of(tiny_params(images)), expected)
    assert "cannot be written" in capsys.readouterr().out


def test_the_least_recently_used_shelf_makes_room():
    def shelf(letter):
        return Cache(cap_gb=2.5e-6).shelf(letter * 32, (996,), np.uint8, in_memory=False)

    for age, letter in enumerate("ab"):
        assert shelf(letter).put("k", np.zeros(996))
        os.utime(shelf(letter).folder, (age, age))
    shelf("a")
    assert shelf("c").put("k", np.zeros(996))
    assert ["k" in shelf(letter) for letter in "abc"] == [True, False, True]
