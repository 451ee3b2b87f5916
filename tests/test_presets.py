import numpy as np
import pytest

import fedlens
from fedlens.params.schedule import plan_round
from fedlens.params.unused import unused_keys
from fedlens.studies.cells import expand
from tests.helpers import REPOSITORY, simulated, write_class_folders
from tests.stand_ins import OCTA_CLASSES, write_cbis_ddsm, write_inbreast, write_octa500

PRESETS = REPOSITORY / "params"
ONE_ROUND = {"model.weights": "random", "train.rounds": 1, "train.local_epochs": 1}


def preset(name, overrides=None):
    return fedlens.load_params(PRESETS / f"{name}.yaml", overrides)


@pytest.mark.parametrize("name", [path.stem for path in sorted(PRESETS.glob("*.yaml"))])
def test_a_preset_sets_nothing_in_vain(name):
    others = {"train.fedprox", "train.fedadagrad", "train.fedyogi", "train.fedmri"}
    if name == "octa-best":  # Its study of freezing needs this for the arm that freezes all.
        others.add("model.standardize")
    assert set(unused_keys(preset(name))) == (others if name.startswith("octa") else set())


def test_the_oral_stages_are_the_papers():
    first, middle, last = (plan_round(preset("oral"), number) for number in (1, 6, 25))
    assert (first.levels, first.local_epochs) == (("full",), 3)
    assert (middle.levels, middle.local_epochs, middle.backbone_lr < middle.lr) == (
        ("none",),
        3,
        True,
    )
    assert (last.levels, last.local_epochs, last.backbone_lr, last.lr) == (("none",), 2, 2e-5, 4e-5)


@pytest.mark.parametrize(
    ("name", "amd", "classes"), [("octa", 3, 7), ("octa-b", 6, 4), ("octa-c", 3, 4)]
)
def test_the_octa_scenarios(project, name, amd, classes):
    write_octa500(project / "data" / "octa500", dict.fromkeys(OCTA_CLASSES, 3), side=64)
    labels = fedlens.prepare(preset(name)).manifest["label"].str.upper()
    assert (labels.nunique(), (labels == "AMD").sum()) == (classes, amd)


def ran_a_round(params):
    outcome, engine = simulated(params)
    assert np.isfinite(outcome.history["train/loss"]).all()
    assert outcome.kept[None].checkpoint.arrays["head.weight"].any()
    assert outcome.predictions.filter(like="p_").notna().all(axis=None)
    return outcome, engine


@pytest.mark.release
@pytest.mark.slow
def test_the_breast_preset_runs_a_round(project):
    for seed, name in enumerate(("breakhis", "busi")):
        classes = ("benign", "malignant", "normal")[: 2 + seed]
        write_class_folders(project / "data" / name, classes, each=3, seed=seed)
    write_inbreast(project / "data" / "inbreast")
    write_cbis_ddsm(project / "data" / "cbis-ddsm")
    outcome, engine = ran_a_round(preset("breast", ONE_ROUND))
    assert len(outcome.history.filter(like="/train/loss").columns) == 4
    # The paper says about 36 million.
    assert 32e6 < engine.trainable_parameters == engine.parameters < 36e6


@pytest.mark.slow
def test_the_oral_preset_runs_a_round_of_each_stage(project):
    for seed, name in enumerate(("oral-kaggle", "oral-lips-tongue")):
        write_class_folders(project / "data" / name, ("cancer", "non-cancer"), each=5, seed=seed)
    soon = {"train.rounds": 3, "train.stages.0.from_round": 2, "train.stages.1.from_round": 3}
    outcome, _ = ran_a_round(preset("oral", ONE_ROUND | soon))
    assert set(outcome.predictions["split"]) == {"val", "external"}


@pytest.mark.slow
def test_the_octa_preset_runs_a_round(project):
    write_octa500(project / "data" / "octa500", dict.fromkeys(OCTA_CLASSES, 3), side=240)
    _, engine = ran_a_round(preset("octa", ONE_ROUND))
    assert engine.trainable_parameters == 14_343


def test_the_skin_study_gives_its_own_rate_to_each_method_that_trains_in_rounds():
    cells = expand(fedlens.load_study("hospitals", PRESETS / "skin.yaml"))
    trains = {cell.labels["variant"]: cell.params.train for cell in cells}
    in_rounds = [trains[name] for name in ("fedavg", "fine-tuned", "ditto")]
    assert [(t.strategy, t.optimizer, t.lr, t.fine_tune.epochs) for t in in_rounds] == [
        ("fedavg", "sgd", 0.00024, 0),
        ("fedavg", "sgd", 0.00024, 5),
        ("ditto", "adam", 0.000032, 0),
    ]
