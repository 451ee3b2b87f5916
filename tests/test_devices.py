"""What feeds a GPU, as far as a CPU can show it."""

import threading

import numpy as np
import pytest
import torch

import fedlens
from fedlens import FedlensError
from fedlens.data.images.threads import ahead
from fedlens.methods.gradient import local_training as loop
from fedlens.methods.gradient.dp_sgd import _normal
from fedlens.models import engine
from fedlens.models.device import Compute
from fedlens.privacy.noise import Keystream
from tests.helpers import simulated, tiny_params


def test_work_ahead_keeps_its_order_and_its_distance():
    begun = []
    results = ahead(lambda n: begun.append(threading.get_ident()) or n * n, range(100), 4)
    assert (next(results), len(begun) <= 5) == (0, True)
    assert list(results) == [n * n for n in range(1, 100)]
    assert threading.get_ident() not in begun


def test_noise_from_words_is_the_keystreams_normal():
    found = _normal(Keystream(bytes(32)).words(100_000), torch.device("cpu"))
    np.testing.assert_allclose(found, Keystream(bytes(32)).normal((100_000,)), rtol=1e-12)


def test_the_loss_scale_is_kept_across_rounds(images, monkeypatch):
    """With one step in a round, a fresh scale would overflow in every round."""
    half, loss = Compute(torch.device("cpu"), torch.float16), loop._loss
    monkeypatch.setattr(engine, "choose_compute", lambda _: half)
    monkeypatch.setattr(loop, "_loss", lambda rule, batch: 50 * loss(rule, batch))
    steps = {"train.rounds": 12, "train.local_epochs": 1, "train.batch_size": 64}
    skipped = simulated(tiny_params(images, steps))[0].history["site/client-1/train/skipped_steps"]
    assert (skipped.iloc[0], skipped.iloc[-1]) == (1, 0)


def test_predict_takes_a_device(images):
    run = fedlens.train(tiny_params(images))
    assert fedlens.predict(run, images, device="cpu").equals(fedlens.predict(run, images))
    with pytest.raises(FedlensError, match="cuda:9"):
        fedlens.predict(run, images, device="cuda:9")
