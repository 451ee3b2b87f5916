"""CUDA against the CPU, with random weights. They skip on a machine without it."""

import numpy as np
import pytest
import torch

import fedlens
from fedlens.methods.gradient.dp_sgd import _normal
from fedlens.models.predict import Predictor
from fedlens.privacy.noise import Keystream
from tests.helpers import (
    DECODER,
    LESION,
    assert_identical,
    mask_params,
    simulated,
    tiny_params,
    weights_of,
    write_lesions,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
SEEDED_DP = {"privacy.dp": {"noise_multiplier": 1, "reproducible": True}}
SMOOTH = {"train.optimizer": "sgd", "train.lr": 0.01, "train.select": "last"}


@pytest.mark.parametrize(
    "more", [SMOOTH, SMOOTH | {"model.freeze": "none"}, SMOOTH | SEEDED_DP, LESION]
)
@pytest.mark.parametrize(("precision", "within"), [("float32", 0.02), ("mixed", 0.15)])
def test_cuda_gives_the_cpus_probabilities(project, more, precision, within):
    folder = write_lesions(project / "x")
    devices = ({}, {"runtime": {"device": "cuda", "precision": precision}})
    cpu, cuda = (simulated(tiny_params(folder, more | own))[0].predictions for own in devices)
    np.testing.assert_allclose(cuda["p_benign"], cpu["p_benign"], atol=within)


def test_the_same_inputs_give_the_same_weights(images):
    params = tiny_params(images, {"runtime.device": "cuda", "model.freeze": "none"})
    assert_identical(weights_of(params), weights_of(params))


def test_noise_on_the_device_is_the_keystreams():
    found = _normal(Keystream(bytes(32)).words(10_000), torch.device("cuda"))
    np.testing.assert_allclose(found.cpu(), Keystream(bytes(32)).normal((10_000,)), rtol=1e-9)


def test_predict_runs_where_the_run_did_unless_told_otherwise(images):
    run = fedlens.train(tiny_params(images))
    assert Predictor(run.bundle).network.device.type == "cpu"
    cpu, cuda = (fedlens.predict(run, images, device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda["p_benign"], cpu["p_benign"], atol=0.01)


@pytest.mark.parametrize("head", [DECODER, DECODER | SEEDED_DP, {"train.strategy": "closed_form"}])
def test_cuda_draws_the_cpus_masks(project, head):
    params = mask_params(project, head, values=(1, 2), empty=5)
    cpu, cuda = (
        fedlens.train(fedlens.load_params(params, {"runtime.device": device}))
        for device in ("cpu", "cuda")
    )
    assert cuda.metrics["test/dice"] == pytest.approx(cpu.metrics["test/dice"], abs=0.05)
    path = cuda.predictions["path"][0]
    maps = (fedlens.locate(cuda, path, device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(*maps, atol=0.05)


def test_float32_is_whole_and_the_users_random_numbers_stay(images):
    before = torch.cuda.get_rng_state()
    run = fedlens.train(tiny_params(images, {"runtime.device": "cuda", "model.freeze": "none"}))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    cpu, cuda = (fedlens.predict(run, images, device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda["p_benign"], cpu["p_benign"], atol=2e-4)


def test_cuda_explains_a_vit(project):
    settings = LESION | {"runtime.device": "cuda", "evaluate.explained_images": 4}
    scores = fedlens.explain(
        fedlens.train(tiny_params(write_lesions(project / "x"), settings))
    ).scores
    assert scores.query("method == 'lesion head'")["deletion"].between(0, 1).tolist() == [True] * 4
