"""A site's own head, against hand calculations and refits with scikit-learn."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import mannwhitneyu, norm
from sklearn.linear_model import Ridge

from fedlens.methods.borrow import Lent
from fedlens.methods.own_head import SENT_PENALTIES, TrainingSet
from fedlens.methods.ridge import VARIANCE_FLOOR


def training_set(images=24, width=6, classes=2, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    labels, groups = (
        np.arange(images) % classes,
        np.unique(rng.integers(0, 14, images), False, True)[1],
    )
    features = noise * rng.normal(size=(images, width)) + labels[:, None] * np.linspace(0, 1, width)
    weights = 1 + labels / 2
    return TrainingSet(
        features * np.arange(1, width + 1) + 5, np.eye(classes)[labels], weights, groups
    )


def ridge(data, targets, penalty, rows=slice(None)):
    variance = data.features.var(axis=0)
    scale = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
    fit = Ridge(penalty * len(scale)).fit(
        data.features[rows] / scale, targets[rows], data.weights[rows]
    )
    return np.vstack([fit.coef_.T / scale[:, None], fit.intercept_])


def outputs(data, head):
    return data.features @ head[:-1] + head[-1]


def assert_proportional(found, expected):
    """The scale that makes logits of them is chosen afterwards."""
    np.testing.assert_allclose(
        found / np.abs(found).max(), expected / np.abs(expected).max(), atol=1e-8
    )


def test_one_feature_by_hand():
    # x is -1, -1, 1, 1 and so is 2y - 1. The borrowed head explains half of y's slope of 1/2. Ridge
    # with a penalty of 4 fits 4 / (4 + 4) of the rest, so the slope is 1/4 + 1/8.
    x = np.array([[-1.0], [-1], [1], [1]])
    data = TrainingSet(x, np.eye(2)[[0, 0, 1, 1]], np.ones(4), np.arange(4))
    borrowed = np.array([[[-0.25, 0.25], [0.5, 0.5]]])
    head = data.blend(borrowed, [1], [4 / (1 + VARIANCE_FLOOR)]).head
    assert_proportional(head, np.array([[-0.375, 0.375], [0.5, 0.5]]))


def test_what_a_site_sends_is_ridge_on_its_own_scale():
    data = training_set()
    heads = data.heads_to_send([np.ones(6, bool), np.arange(6) > 3])
    for head, penalty in zip(heads, SENT_PENALTIES, strict=False):
        np.testing.assert_allclose(head, ridge(data, data.targets, penalty), atol=1e-10)
    assert not heads[2:, :4].any()
    assert heads[2:, 4:].all()


def test_agreement_is_mann_and_whitneys_test():
    data, head = training_set(noise=3), training_set(seed=1).heads_to_send([np.ones(6, bool)])
    data = TrainingSet(data.features, data.targets, data.weights, np.arange(24))
    scores = np.diff(outputs(data, head.mean(axis=0)))[:, 0]
    test = mannwhitneyu(scores[1::2], scores[::2], False, "less", method="asymptotic")
    assert 0.5 < data.agreement(head) == pytest.approx(test.pvalue)
    assert data.agreement(-head) == pytest.approx(norm.cdf(-norm.ppf(test.pvalue)))


@pytest.mark.parametrize(("width", "classes"), [(6, 2), (40, 2), (6, 3)])
def test_the_blend_equals_refits_that_leave_each_group_out(width, classes):
    data, amounts, penalties = training_set(24, width, classes), (0, 1, 2), (0.3, 3)
    borrowed = training_set(60, width, classes, seed=1).heads_to_send([np.ones(width, bool)])
    starts = [0 * borrowed[0], *(amount * head for amount in amounts[1:] for head in borrowed)]
    trust, heads, worth = data.agreement(borrowed), [], []
    for penalty in penalties:
        for start in starts:
            rest, loss = data.targets - outputs(data, start), 0
            for out in (data.groups == group for group in set(data.groups)):
                errors = (rest - outputs(data, ridge(data, rest, penalty, ~out)))[out]
                loss += np.mean(data.weights[out, None] * errors**2, axis=0)
            loss = np.full(2, loss.sum()) if classes == 2 else loss
            prior = trust / 4 if start.any() else 1 - trust
            worth.append(np.log(prior) - len(set(data.groups)) / 4 * np.log(loss))
            heads.append(start + ridge(data, rest, penalty))
    shares = softmax(worth, axis=0)  # Each class has its own.
    assert shares.max() < 0.9
    expected = np.einsum("hc,hwc->wc", shares, heads)
    assert_proportional(data.blend(borrowed, amounts, penalties).head, expected)


def test_a_site_counts_for_a_class_by_its_groups_of_it():
    labels = np.repeat([0, 1, 2], [400, 40, 6])
    groups = np.arange(len(labels)) // 2
    data = TrainingSet(np.zeros((446, 1)), np.eye(4)[labels], np.ones(446), groups)
    assert data.support.tolist() == [1, 0.5, 0.2, 0.1]
    assert training_set().support.tolist() == [1, 1]
    sent = {"heads": np.array([[3.0, 0.2]]), "support": np.array([1, 0.1]), "agreement": 1}
    total = Lent(sent["heads"] + [[0.5 * 6, 0.9 * 12]], sent["support"] + [0.5, 0.9])
    np.testing.assert_allclose(total.mean, [[4, 11]])
    np.testing.assert_allclose(total.without(sent).mean, [[6, 12]])


def test_it_borrows_a_good_head_and_declines_an_inverted_one():
    data, good = training_set(width=40, noise=2), training_set(400, 40, seed=1, noise=2)
    heads = good.heads_to_send([np.ones(40, bool)])
    taken, declined = (data.blend(h, (0, 1, 2), (1, 10)) for h in (heads, heads[..., ::-1]))
    assert taken.share > 0.5
    assert declined.share < 0.05
