import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from fedlens import FedlensError, load_params
from fedlens.params.reference import reference_table
from fedlens.params.train import STRATEGY_NAMES
from fedlens.params.unused import unused_settings
from fedlens.params.yaml_text import parse_assignment
from tests.helpers import REPOSITORY

MINIMAL = {"data": {"sites": {"a": {"path": "images"}}}}


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def test_only_the_sites_need_giving(project):
    params = load_params(MINIMAL)
    assert params.data.sites["a"].path == project / "images"
    assert (params.train.strategy, params.train.rounds, params.model.freeze) == (
        "auto",
        20,
        "full",
    )


def test_params_are_frozen():
    with pytest.raises(ValidationError):
        load_params(MINIMAL).train.rounds = 1


def test_overrides_beat_the_file_which_beats_its_parent():
    write("p/base.yaml", "seed: 1\ntrain: {rounds: 7, lr: 1e-2}\ndata: {sites: {old: x}}")
    child = write("p/child.yaml", "extends: base.yaml\ntrain: {rounds: 9}\ndata: {sites: {new: y}}")
    params = load_params(child, {"seed": 3, "data.sites.new.layout": "busi"})
    assert (params.seed, params.train.rounds, params.train.lr) == (3, 9, 0.01)
    assert {name: (s.path.name, s.layout) for name, s in params.data.sites.items()} == {
        "new": ("y", "busi")
    }


def test_overrides_leave_their_source_alone():
    load_params(MINIMAL, {"data.sites.b.path": "more", "data.sites.a": None})
    assert MINIMAL == {"data": {"sites": {"a": {"path": "images"}}}}


def test_yaml_does_not_retype_names():
    text = "data: {sites: {010: x}, classes: [no, yes], relabel: {1.10: no, x: null}}"
    data = load_params(write("p.yaml", text + "\nmodel: {standardize: no}")).data
    assert (list(data.sites), data.classes) == (["010"], ("no", "yes"))
    assert data.relabel == {"1.10": "no", "x": None}
    assert load_params("p.yaml").model.standardize is False


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.round": 5}, "Unknown key 'train.round'. Did you mean 'train.rounds'?"),
        ({"rounds": 5}, "Did you mean 'train.rounds'?"),
        ({"data.sites.a.pth": "x"}, "Did you mean 'data.sites.a.path'?"),
        ({"model.freeze": "ful"}, "Did you mean 'full'?"),
        ({"train.rounds": 0}, "rounds is 0, so nothing would train"),
        ({"train.lr": "nan"}, "train.lr cannot be 'nan'"),
        ({"train": 5}, "train holds other keys"),
        ({"data.split": {"val": 0.5, "test": 0.5}}, "leave no training data"),
        ({"data.classes": ["a", "b"], "data.positive": "c"}, "must be one of classes"),
        ({"data.sites": {}}, "No data is named"),
    ],
)
def test_bad_settings_are_explained(overrides, message):
    with pytest.raises(FedlensError, match=re.escape(message)):
        load_params(MINIMAL, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2.*'seed' is given twice"),
        ("train:\n\trounds: 2", "line 2.*Use plain spaces"),
        ("- a list", "key: value"),
        ("extends: p.yaml", "extends itself"),
        ("extends: gone.yaml", "Cannot read the params file gone.yaml"),
        ("a: &a [*a]", "expands to more than"),
        ("#" * 300_000, "is over 256 KB"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files_are_explained(text, message):
    with pytest.raises(FedlensError, match=message):
        load_params(write("p.yaml", text))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("k=[a, 2]", ["a", "2"]),
        ("k=null", None),
        ("k=a: b #c=d", "a: b #c=d"),
        ("k='null'", "null"),
    ],
)
def test_command_line_values(text, value):
    assert parse_assignment(text) == ("k", value)


def test_a_key_without_effect_is_named():
    assert unused_settings(load_params(MINIMAL)) == []
    assert unused_settings(load_params(MINIMAL, {"data.partition.alpha": 0.1})) == [
        "data.partition.alpha has no effect, because data.partition.kind is stratified."
    ]


@pytest.mark.parametrize("name", STRATEGY_NAMES[:-1])
def test_the_schema_takes_each_registered_strategy(name):
    assert load_params(MINIMAL, {"train.strategy": name}).train.strategy == name


def test_the_reference_page_is_current():
    assert reference_table() in (REPOSITORY / "docs" / "params.md").read_text()
