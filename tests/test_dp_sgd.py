"""The mechanism itself: gradients, clipping, noise and sampling."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedlens
from fedlens import FedlensError, Strategy
from fedlens.federation.examples import Examples
from fedlens.methods.features import noisy_feature_sum
from fedlens.methods.gradient.dp_sgd import image_gradients, train_privately
from fedlens.methods.gradient.strategies import create_strategy
from fedlens.methods.gradient.strategy import LocalRound
from fedlens.models.engine import Engine
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounting import Charge
from fedlens.privacy.noise import Keystream
from fedlens.privacy.spending import Units
from fedlens.targets.classes import Classes
from tests.helpers import tiny_params

KEY = bytes(range(32))
PLAIN_SGD = {"train.optimizer": "sgd", "train.lr": 1.0, "data.augment.recipe": "none"}


class Bench:
    """One site's images and a network whose head is not zero."""

    def __init__(self, folder, overrides, count=20):
        self.params = tiny_params(folder, {"privacy.dp": {}} | PLAIN_SGD | overrides)
        rows = fedlens.prepare(self.params).manifest.sample(count, random_state=0)
        self.examples = Examples.of(rows, Classes(("malignant", "benign")), self.params.data.image)
        self.engine = Engine(self.params, 2)
        self.network, self.units = self.engine.network, Units.of(rows, "image")
        generator = torch.Generator().manual_seed(0)
        for parameter in self.network.trainable().values():  # Some layers start at zero.
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
        self.start = self.network.checkpoint()
        self.local = LocalRound(self.network, self.start.parameters | self.start.buffers)

    def step(self, noise, rate=1.0, rule=None):
        """The gradient that one step followed."""
        work = (rule or Strategy(None), self.local, self.examples, self.params)
        plan, charge = plan_round(self.params, 1), Charge(noise, rate, 1)
        train_privately(self.engine, *work, plan, self.units, charge, Keystream(KEY))
        after = self.network.checkpoint().parameters
        return np.concatenate(
            [(old - after[k]).ravel() for k, old in self.start.parameters.items()]
        )

    def slow_gradients(self):
        self.network.eval()
        for image, label in zip(self.examples.images, self.examples.labels, strict=True):
            logits = self.network.head(self.network.features(self.engine.activations([(image, 0)])))
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor([label]))
            parts = torch.autograd.grad(
                loss, list(self.local.parameters.values()), materialize_grads=True
            )
            yield np.concatenate([part.contiguous().numpy().ravel() for part in parts])


def assert_clips_as_the_slow_way(folder, overrides, count=20):
    gradients = np.array(list(Bench(folder, overrides, count).slow_gradients()), np.float64)
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    clip = float(np.median(norms))  # Half are clipped.
    expected = (gradients * np.minimum(1, clip / norms)).mean(axis=0)
    found = Bench(folder, overrides | {"privacy.dp.clip": clip}, count).step(noise=0)
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "model",
    [
        {"freeze": "full"},
        {"freeze": "most"},
        {"freeze": "none"},
        {"freeze": "partial", "backbone": "test_vit"},
        {"freeze": "most", "backbone": "test_convnext", "second": {"backbone": "test_resnet"}},
    ],
    ids=str,
)
def test_clipped_gradients_match_a_slow_reference(images, model):
    assert_clips_as_the_slow_way(images, {f"model.{key}": v for key, v in model.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone",
    [
        "swin_tiny_patch4_window7_224",
        "mobilenetv3_small_100",
        "densenet121",
        "facebook/dinov2-small",
    ],
)
def test_so_do_those_of_larger_families(images, backbone):
    settings = {"model.backbone": backbone, "model.freeze": "most", "data.image.size": 64}
    assert_clips_as_the_slow_way(images, settings, count=4)


def test_class_weights_outlast_the_clipping_and_stay_within_it(images):
    bench = Bench(images, {"privacy.dp.clip": 0.01})
    gradients = np.array(list(bench.slow_gradients()))
    clipped = 0.01 * gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    bench.local.class_weights = torch.tensor([10.0, 2.0])
    expected = np.array([1, 0.2])[bench.examples.labels] @ clipped / 20
    assert np.linalg.norm(bench.step(noise=0) - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("rate", [1.0, 0.25, 1e-9], ids=["all", "some", "an empty batch"])
def test_the_noise_has_the_stated_variance(images, rate):
    settings = {"model.freeze": "most", "privacy.dp.clip": 0.7}
    noise = Bench(images, settings).step(3.0, rate) - Bench(images, settings).step(0.0, rate)
    standard = noise / (3.0 * 0.7 / (rate * 20))
    assert len(standard) > 50_000
    assert standard.std() == pytest.approx(1, abs=0.01)
    assert stats.kstest(standard, "norm").pvalue > 0.001


def test_a_strategy_meets_one_image_at_a_time_and_only_noisy_gradients(images):
    seen = []

    class Watching(Strategy):
        def objective(self, batch):
            seen.append(len(batch.labels))
            return 0 * batch.losses.mean() + 0.1 * batch.local.parameters["head.bias"].sum()

        def adjust_gradients(self, local):
            seen.append(local.gradient("head.weight").abs().min() > 0)

    assert Bench(images, {}).step(1.0, rule=Watching(None)).any()
    assert seen == [1, True]
    assert Bench(images, {}).step(0.0, rule=Watching(None))[-2:] == pytest.approx([0.1, 0.1])


def test_fedmri_has_no_private_negatives(images):
    settings = {"model.freeze": "most", "train.fedmri.contrastive_weight": 10}
    bench = Bench(images, settings | {"train.strategy": "fedmri"})
    found = bench.step(0.0, rule=create_strategy(bench.params.train))
    np.testing.assert_array_equal(found, Bench(images, settings).step(0.0))


def test_an_objective_that_keeps_a_value_is_refused(images):
    class Keeping(Strategy):
        def objective(self, batch):
            self.notes.append(batch.losses.item())
            return batch.losses.mean()

    bench = Bench(images, {})
    activations = bench.engine.activations([(image, 0) for image in bench.examples.images])
    with pytest.raises(FedlensError, match="cannot take a gradient for each image"):
        image_gradients(Keeping(None), bench.local, activations, torch.zeros(20).long())


def test_images_are_sampled_independently():
    units, secret = Units(np.arange(50)), Keystream(KEY)
    batches = [units.sample(0.2, secret) for _ in range(4000)]
    sizes = np.array(list(map(len, batches)))
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 50 * 0.2 * 0.8), rel=0.06)
    assert stats.chisquare(np.bincount(np.concatenate(batches))).pvalue > 0.001


def test_a_patient_gives_one_image_at_most_and_counts_once():
    rows = pd.DataFrame({"site": list("aaaaab"), "patient": ["7", "y", "007", "7", "z", "7"]})
    units, secret = Units.of(rows, "patient"), Keystream(KEY)
    batches = [units.sample(0.6, secret) for _ in range(6000)]
    assert len(units) == 4
    assert not any(len({0, 2, 3} & set(batch)) > 1 for batch in batches)
    shares = np.bincount(np.concatenate(batches)) / 6000
    assert shares == pytest.approx([0.2, 0.6, 0.2, 0.2, 0.6, 0.6], abs=0.02)


def test_one_image_moves_the_feature_sum_no_further_than_its_noise_hides():
    features = np.random.default_rng(0).normal(size=(5, 5000)) * [[1], [2], [0.5], [1e6], [0]]
    scale, frozen = np.full(5000, 2.0), [slice(0, 1600), slice(2600, 5000)]

    def total(rows, noise):
        return noisy_feature_sum([rows], scale, frozen, noise, Keystream(KEY))

    exact, bound = total(features, 0)[0], 4000**0.5
    moves = [np.linalg.norm(exact - total(np.delete(features, i, 0), 0)[0]) for i in range(5)]
    assert max(moves) <= bound * (1 + 1e-9)
    assert moves[0] == pytest.approx(bound / 2, rel=0.05)
    noisy, variance = total(features, 3)
    assert variance == pytest.approx((3 * bound) ** 2)
    assert (noisy - exact)[np.r_[tuple(frozen)]].std() == pytest.approx(3 * bound, rel=0.04)
    assert not noisy[1600:2600].any()


def test_the_keystream_is_aes_and_differs_without_a_key():
    # The AES-256 encryption of a zero block under a zero key, from NIST's test vectors.
    assert Keystream(bytes(32)).words(2).tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    assert Keystream().words(1) != Keystream().words(1)
