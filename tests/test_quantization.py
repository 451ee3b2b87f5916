import numpy as np
import pytest

import fedlens
from fedlens.federation.quantization import dequantize, quantize
from tests.helpers import assert_identical, simulated, tiny_params, weights_of

UPDATE = np.random.default_rng(0).normal(size=(7, 100)).astype(np.float32)
UNFROZEN = {"model.freeze": "none", "train.rounds": 1, "train.optimizer": "sgd", "train.lr": 0.1}


def received(array, bits, seed=0):
    sent = quantize({"w": array}, (), bits, np.random.default_rng(seed))
    return dequantize(sent, {"w": array.shape})["w"]


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_number_goes_to_a_neighbouring_level_and_is_right_on_average(bits):
    step = np.ptp(UPDATE) / (2**bits - 1)
    copies = np.stack([received(UPDATE, bits, seed) for seed in range(200)])
    assert np.abs(copies - UPDATE).max() <= step
    # A coin's deviation is at most half a step.
    assert np.abs(copies.mean(axis=0) - UPDATE).max() < 5 * (step / 2) / np.sqrt(200)
    assert len(np.unique(copies[0].ravel()[:256])) <= 2**bits


def test_numbers_on_the_levels_and_constant_blocks_come_back_exactly():
    array = np.concatenate([np.tile([-1, 1, 3, 5], 64), np.zeros(256), np.full(10, 7)])
    np.testing.assert_allclose(received(array, 2), array, atol=1e-6)


def test_the_size_by_hand():
    arrays = {"w": np.ones(1024, np.float32), "bias": np.ones(2), "variance": np.ones(512)}
    sent = quantize(arrays, ["variance"], 4, np.random.default_rng(0))
    assert sent.pop("bias") is arrays["bias"]
    assert sent.pop("variance") is arrays["variance"]
    assert sum(array.nbytes for array in sent.values()) == 1024 * 4 / 8 + 4 * 2 * 4


def test_codes_for_another_shape_are_not_decoded():
    sent = quantize({"w": UPDATE}, (), 4, np.random.default_rng(0))
    assert dequantize(sent, {"w": (10, 100)}).keys() == sent.keys()


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "median"])
def test_a_run_sends_less_and_lands_near_the_exact_one(images, strategy):
    settings = UNFROZEN | {"train.strategy": strategy}
    (exact, engine), (small, _) = (
        simulated(tiny_params(images, settings | more)) for more in ({}, {"train.update_bits": 8})
    )
    assert small.history["bytes/up"].sum() < 0.5 * exact.history["bytes/up"].sum()
    ours, theirs = small.kept[None].checkpoint, exact.kept[None].checkpoint
    assert_identical(ours.buffers, theirs.buffers)
    start = engine.untrained[("none",)].parameters
    error, change = (
        np.sqrt(sum(np.square(other[key] - theirs.parameters[key]).sum() for key in start))
        for other in (ours.parameters, start)
    )
    assert 0 < error < 0.02 * change


@pytest.mark.slow
def test_it_repeats_and_leaves_the_baselines_and_the_budget_alone(images):
    params = tiny_params(images, UNFROZEN | {"train.update_bits": 2})
    assert_identical(weights_of(params), weights_of(params))
    pooled = fedlens.load_params(params, {"train.strategy": "centralized"})
    exact = fedlens.load_params(pooled, {"train.update_bits": None})
    assert_identical(weights_of(pooled), weights_of(exact))
    private = {"privacy.dp.epsilon": 4, "model.backbone": "resnet18"}
    spent = [
        simulated(tiny_params(images, private | more))[0].history["privacy/epsilon"].tolist()
        for more in ({}, {"train.update_bits": 2})
    ]
    assert spent[0] == spent[1]


def test_it_is_refused_where_it_would_save_nothing(images):
    with pytest.raises(fedlens.FedlensError, match="save nothing"):
        tiny_params(images, {"train.update_bits": 4, "privacy.secure_aggregation": True})
