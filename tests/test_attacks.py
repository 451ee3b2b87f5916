"""What an update gives back, and what a faulty site does to the others."""

import numpy as np
import pytest
from scipy import stats

import fedlens
from fedlens import FedlensError
from fedlens.federation.statistic import Reply
from fedlens.methods.gradient.strategies import Median
from fedlens.methods.gradient.updates import Update
from fedlens.params.strategies import MedianOptions
from fedlens.report.privacy import inversion_table
from tests.helpers import simulated, tiny_params, write_class_folders


def test_a_batch_of_one_comes_back_whole_unless_a_mechanism_hides_it(tmp_path):
    folder = write_class_folders(tmp_path / "a", each=40)
    params = tiny_params(folder, {"privacy.dp.epsilon": 1, "data.partition.clients": 3})
    found = fedlens.audit_updates(params, batches=[1, 4, 999], trials=8)
    one, four = (own.set_index("mechanism") for _, own in found.groupby("batch"))
    np.testing.assert_allclose(
        one.loc["none", ["features", "labels", "picked"]].astype(float), 1, atol=1e-4
    )
    assert four["labels"]["none"] == 1
    assert 0.95 > one["features"]["secure aggregation"] > one["features"]["both"]
    assert abs(one["features"]["DP at epsilon 1"]) < 0.15
    assert one["picked"]["chance"] < 0.5
    assert len(inversion_table(found, False).rows) == 10


@pytest.mark.parametrize(("sites", "trim"), [(5, 0.5), (4, 0.5), (10, 0.2), (2, 0.5)])
def test_the_median_and_the_trimmed_mean_are_scipys(sites, trim):
    changes = np.random.default_rng(0).normal(size=(sites, 3, 2))

    class Sites:
        def ask(self, task):
            return {
                n: Reply({"w": c * (n + 1), "weight": np.array(n + 1)})
                for n, c in enumerate(changes)
            }

    task = Update(round=1)
    total = Median(MedianOptions(trim=trim)).combine(Sites(), task).arrays
    expected = np.median(changes, axis=0) if trim == 0.5 else stats.trim_mean(changes, trim)
    np.testing.assert_allclose(total["w"] / total["weight"], expected)


def test_flipped_labels_move_the_mean_further_than_the_median(tmp_path):
    folder = write_class_folders(tmp_path / "a", each=60)
    common = {"data.partition.clients": 5, "train.rounds": 1, "train.optimizer": "sgd"}

    def weights(strategy, flipped):
        more = {"train.strategy": strategy, "data.partition.flipped": flipped}
        return (
            simulated(tiny_params(folder, common | more))[0]
            .kept[None]
            .checkpoint.arrays["head.weight"]
        )

    def kept_share(strategy):
        clean, spoilt = (weights(strategy, flipped) for flipped in (0, 1))
        return (clean * spoilt).sum() / np.square(clean).sum()

    assert kept_share("fedavg") == pytest.approx(3 / 5, abs=0.12)
    assert kept_share("median") > kept_share("fedavg") + 0.1
    clean, spoilt = (
        fedlens.prepare(tiny_params(folder, common | {"data.partition.flipped": n})).manifest
        for n in (0, 1)
    )
    changed = spoilt[spoilt["label"] != clean["label"]]
    assert changed.equals(spoilt.query("client == 'client-5' and split == 'train'"))
    with pytest.raises(FedlensError, match="only their sum"):
        tiny_params(folder, {"train.strategy": "median", "privacy.secure_aggregation": {}})
