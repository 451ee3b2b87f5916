"""Each update rule against a hand calculation, Flower's classes, or a plain loop."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from torch.nn import functional

import fedlens
from fedlens import FedlensError
from fedlens.data.images.store import image_refs
from fedlens.methods.gradient.local_training import plan_batches
from fedlens.methods.gradient.rounds import run_round
from fedlens.methods.gradient.strategies import STRATEGIES, create_strategy, info_nce
from fedlens.methods.gradient.strategy import Batch, LocalRound
from fedlens.methods.gradient.updates import Update, weighted_update
from fedlens.models.checkpoint import Checkpoint
from fedlens.models.engine import Engine
from fedlens.params.schedule import plan_round
from fedlens.params.train import STRATEGY_NAMES, Train
from tests.helpers import assert_identical, simulated, sweep, tiny_params, weights_of
from tests.test_federation import Scripted, on_server

LAST = {"train.select": "last"}
MOST = LAST | {"model.freeze": "most"}
UNEVEN = {"data.partition": {"kind": "dirichlet", "alpha": 1, "min_groups": 4, "clients": 3}}


def strategy(name, **options):
    return create_strategy(Train(strategy=name, **({name: options} if options else {})))


def test_every_name_has_a_class():
    assert (
        *STRATEGIES,
        "closed_form",
        "borrow",
        "centralized",
        "standalone",
        "auto",
    ) == STRATEGY_NAMES


# The changes are 2, -1 and 1/2 in turn. With beta1 = 1/2, the first moments are 1, 0 and 1/4.
@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        # Second moments: 4, 5, 21/4.
        ("fedadagrad", {}, [1 / (2 + 1), 0, 0.25 / (5.25**0.5 + 1)]),
        # 1, then 1 as sign(1 - 1) = 0, then 1 - 1/16.
        ("fedyogi", {"beta2": 0.75}, [1 / (1 + 1), 0, 0.25 / (0.9375**0.5 + 1)]),
        # 1, 1, 13/16.
        (
            "fedadam",
            {"beta2": 0.75, "bias_correction": False},
            [1 / (1 + 1), 0, 0.25 / (0.8125**0.5 + 1)],
        ),
    ],
)
def test_three_server_steps_by_hand_and_buffers_are_only_averaged(name, options, steps):
    changes = iter([2, 2, -1, -1, 0.5, 0.5])

    def site(variance, count, weight):
        def reply(start):
            buffers = {"var": np.float32([variance]), "count": np.array(count)}
            trained = Checkpoint({"w": start["w"] + next(changes)}, buffers, {})
            return weighted_update(start, trained, weight)

        return Scripted(f"s{weight}", reply)

    def three_rounds(channel):
        server = strategy(name, eta=0.1, beta1=0.5, tau=1, **options)
        states = [
            Checkpoint({"w": np.float32([1])}, {"var": np.float32([9]), "count": np.array(0)}, {})
        ]
        for number in (1, 2, 3):
            states.append(run_round(server, channel, states[-1], Update(round=number), 1)[0])
        return states[1:]

    states = on_server([site(0.004, 10, 1), site(0.008, 31, 3)], three_rounds)
    weights = [state.parameters["w"][0] for state in states]
    np.testing.assert_allclose(weights, 1 + 0.1 * np.cumsum(steps), rtol=1e-6)
    for state in states:
        np.testing.assert_allclose(state.buffers["var"], np.float32([0.007]), 1e-6, strict=True)
        np.testing.assert_array_equal(state.buffers["count"], np.array(26), strict=True)


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        ("fedavg", {}, flower.FedAvg),
        ("fedadagrad", {"eta": 0.1, "tau": 1e-3}, flower.FedAdagrad),
        ("fedyogi", {"eta": 0.1, "tau": 1e-3, "beta1": 0.8, "beta2": 0.9}, flower.FedYogi),
        ("fedadam", {"eta": 0.1, "tau": 1e-3, "beta1": 0.8, "beta2": 0.9}, flower.FedAdam),
    ],
)
def test_server_steps_match_flowers(name, options, theirs):
    sizes, rounds = [3, 10, 40], 6
    moves = np.random.default_rng(0).normal(0, 0.1, (rounds, len(sizes), 4, 5)).astype(np.float32)
    first = np.ones((4, 5), np.float32)

    def site(index):
        own = iter(moves[:, index])
        trained = lambda start: Checkpoint({"w": start["w"] + next(own)}, {}, {})  # noqa: E731
        return Scripted(f"s{index}", lambda s: weighted_update(s, trained(s), sizes[index]))

    def both(channel):
        ours, state = strategy(name, **options), Checkpoint({"w": first}, {}, {})
        reference = theirs(**{k.replace("beta", "beta_"): v for k, v in options.items()})
        record = ArrayRecord({"w": Array(first)})
        for number in range(1, rounds + 1):
            state, _ = run_round(ours, channel, state, Update(round=number), 1)
            sent = list(reference.configure_train(number, record, ConfigRecord(), channel.grid))
            replies = []
            for message, move, size in zip(sent, moves[number - 1], sizes, strict=True):
                arrays = ArrayRecord({"w": Array(record["w"].numpy() + move)})
                content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": size})}
                replies.append(Message(RecordDict(content), reply_to=message))
            record, _ = reference.aggregate_train(number, replies)
        return state.parameters["w"], record["w"].numpy()

    ours, flowers = on_server([site(index) for index in range(len(sizes))], both)
    assert np.abs(ours - first).mean() > 0.05
    np.testing.assert_allclose(ours, flowers, atol=2e-5)


def plain_head_training(params, local_step, weights=None, drawn=None, after_site=None):
    """A (classes, width + 1) head on the engine's raw features, by plain SGD in float64."""
    cohort, engine = fedlens.prepare(params), Engine(params, 2)
    clients = [rows for _, rows in cohort.manifest.query("split == 'train'").groupby("client")]
    weights = np.array(weights or [len(rows) for rows in clients], float)
    head = np.zeros((2, engine.network.branches[0].width + 1))
    for number in range(1, params.train.rounds + 1):
        ends = {}
        for site in drawn[number] if drawn else range(len(clients)):
            features = torch.cat(list(engine.features(image_refs(clients[site])))).double().numpy()
            inputs = np.column_stack([features, np.ones(len(features))])
            targets = np.eye(2)[(clients[site]["label"] == "malignant").astype(int)]
            local, steps = (
                head.copy(),
                plan_batches(len(inputs), params, site, plan_round(params, number)),
            )
            for rows, _ in steps:
                odds = np.exp(inputs[rows] @ local.T)
                error = odds / odds.sum(axis=1, keepdims=True) - targets[rows]
                local = local_step(site, number, local, head, error, inputs[rows], targets[rows])
            ends[site] = local, len(steps)
        if after_site:
            after_site(head, ends, weights)
        head = np.average([end for end, _ in ends.values()], 0, weights[list(ends)])
    return head


def sgd_params(images, overrides):
    plain = {"train.optimizer": "sgd", "train.lr": 0.05, "model.standardize": False}
    settings = LAST | UNEVEN | plain | {"data.augment.recipe": "none", "train.rounds": 4}
    return tiny_params(images, settings | {"train.batch_size": 4} | overrides)


def assert_head(arrays, expected):
    ours = np.column_stack([arrays["head.weight"], arrays["head.bias"]])
    np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


def descend(site, number, local, start, error, inputs, targets):
    return local - 0.05 * error.T @ inputs / len(inputs)


def test_fedprox_descends_the_squared_distance(images):
    def step(site, number, local, start, *batch):
        return descend(site, number, local, start, *batch) - 0.05 * 3 * (local - start)

    params = sgd_params(images, {"train.strategy": "fedprox", "train.fedprox.mu": 3})
    assert_head(weights_of(params), plain_head_training(params, step))


def test_the_proximal_gradient_is_mu_times_the_distance_and_its_anchor_is_a_copy(images):
    network = Engine(tiny_params(images, MOST), 2).network
    local = LocalRound(network, network.checkpoint().parameters)
    anchors = local.start
    with torch.no_grad():
        for parameter in local.parameters.values():
            parameter += 2
        strategy("fedprox", mu=0.25).adjust_gradients(local)
    assert len(anchors) > 2
    for parameter in local.parameters.values():
        torch.testing.assert_close(parameter.grad, torch.full_like(parameter, 0.5))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"train.strategy": "fedprox", "train.fedprox.mu": 0}, {}),
        (
            {"train.strategy": "fedmri", "train.fedmri.contrastive_weight": 0},
            {"train.strategy": "fedprox"},
        ),
        (
            {"train.strategy": "fedyogi", "train.fedyogi.eta_l": 0.5},
            {"train.strategy": "fedyogi", "train.lr": 0.0005},
        ),
    ],
    ids=["mu of 0", "no contrastive weight", "eta_l"],
)
def test_settings_that_must_train_alike(images, one, other):
    assert_identical(*(weights_of(tiny_params(images, MOST | s)) for s in (one, other)))


@pytest.mark.parametrize("fraction", [1, 0.6])
def test_scaffold_is_option_two_of_its_paper(images, fraction):
    params = sgd_params(images, {"train.strategy": "scaffold", "train.fraction": fraction})
    outcome, _ = simulated(params)
    took_part = outcome.history.set_index("round").filter(like="/train/loss").sort_index(axis=1)
    drawn = {number: np.flatnonzero(row.notna()).tolist() for number, row in took_part.iterrows()}
    assert {len(sites) for sites in drawn.values()} == {round(3 * fraction)}
    assert len(set(map(tuple, drawn.values()))) > 1 or fraction == 1
    controls = dict.fromkeys([0, 1, 2, "server"], 0)

    def step(site, *rest):
        return descend(site, *rest) - 0.05 * (controls["server"] - controls[site])

    def update_controls(start, ends, weights):
        server = controls["server"]
        for site, (end, steps) in ends.items():
            change = (start - end) / (steps * 0.05) - server
            controls[site] = controls[site] + change
            controls["server"] = controls["server"] + change * weights[site] / weights.sum()

    expected = plain_head_training(params, step, drawn=drawn, after_site=update_controls)
    assert_head(outcome.kept[None].checkpoint.arrays, expected)


def test_uniform_weighting_is_the_plain_mean(images):
    params = sgd_params(images, {"train.weighting": "uniform"})
    assert_head(weights_of(params), plain_head_training(params, descend, weights=[1, 1, 1]))


@pytest.mark.parametrize("setting", ["balanced", "per_client", {"malignant": 3}], ids=str)
def test_class_weights(images, setting):
    from sklearn.utils.class_weight import compute_class_weight

    for number in range(10):
        (images / "malignant" / f"scan{number}.png").unlink()
    params = sgd_params(images, {"train.class_weights": setting})
    train = fedlens.prepare(params).manifest.query("split == 'train'")

    def step(site, number, local, start, error, inputs, targets):
        labels = (
            train if setting == "balanced" else train[train["client"] == f"client-{site + 1}"]
        )["label"]
        present = np.unique(labels)
        rule = "balanced" if isinstance(setting, str) else {"benign": 1} | setting
        weights = dict(
            zip(present, compute_class_weight(rule, classes=present, y=labels), strict=True)
        )
        each = targets @ [weights.get("benign", 0), weights.get("malignant", 0)]
        return descend(site, number, local, start, error * each[:, None], inputs, targets)

    assert_head(weights_of(params), plain_head_training(params, step))


def test_cosine_annealing_and_a_clients_own_rate_and_decay(images):
    def step(site, number, local, start, error, inputs, targets):
        rate = 0.01 + (0.05 - 0.01) * [1, 0.853553, 0.5, 0.146447][number - 1]
        rate, decay = (2 * rate, 0.5) if site == 1 else (rate, 0.1)
        return local - rate * (error.T @ inputs / len(inputs) + decay * local)

    settings = {"train.schedule": "cosine", "train.min_lr": 0.01, "train.weight_decay": 0.1}
    own = {"train.clients": {"client-2": {"lr": 0.1, "weight_decay": 0.5}}}
    params = sgd_params(images, settings | own)
    assert_head(weights_of(params), plain_head_training(params, step))


def test_info_nce_by_hand():
    local, anchors = torch.tensor([[2.0, 0], [0, 3]]), torch.tensor([[5.0, 0], [3, 4]])
    # Cosines are [[1, 0.6], [0, 0.8]]; over a temperature of 1/2 the margins are 0.8 and 1.6.
    expected = (np.log1p(np.exp(-0.8)) + np.log1p(np.exp(-1.6))) / 2
    assert float(info_nce(local, anchors, 0.5)) == pytest.approx(expected, rel=1e-6)


def test_fedmri_contrasts_with_the_model_that_the_round_began_with(images):
    params = tiny_params(images, MOST)
    network, untouched = Engine(params, 2).network, Engine(params, 2).network.eval()
    start = network.checkpoint()
    local = LocalRound(network.train(), start.parameters | start.buffers)
    pixels = torch.rand(6, 3, 32, 32, generator=torch.manual_seed(0))
    activations, labels = [network.branches[0].prefix(pixels)], torch.tensor([0, 1] * 3)
    with torch.no_grad():
        for parameter in local.parameters.values():
            parameter += 0.1 * torch.randn_like(parameter)
    batch = Batch(local, activations, labels)
    loss = strategy("fedmri", contrastive_weight=2).objective(batch)
    term = info_nce(batch.features, untouched.features(activations), 0.5)
    torch.testing.assert_close(loss, functional.cross_entropy(batch.logits, labels) + 2 * term)
    loss.backward()
    assert network.training
    assert all(parameter.grad is not None for parameter in local.parameters.values())


def test_fedmri_on_a_head_says_that_it_is_fedprox(images):
    outcome, _ = simulated(tiny_params(images, LAST | {"train.strategy": "fedmri"}))
    assert "contrastive term has no gradient" in outcome.notes[0]
    fedprox = weights_of(tiny_params(images, LAST | {"train.strategy": "fedprox"}))
    assert_identical(outcome.kept[None].checkpoint.arrays, fedprox)


def test_fedbn_without_trainable_normalisation_is_refused(images):
    with pytest.raises(FedlensError, match=r"none of them trains.*model\.freeze"):
        fedlens.train(tiny_params(images, {"train.strategy": "fedbn"}))


@pytest.mark.parametrize(
    ("setting", "own"),
    [
        ({"train.strategy": "fedbn"}, {"weight", "bias", "running_mean", "running_var"}),
        ({"train.buffers": "keep"}, {"running_mean", "running_var"}),
    ],
    ids=["fedbn", "buffers kept"],
)
def test_what_stays_at_a_site_differs_and_its_model_predicts_its_rows(images, setting, own):
    run = fedlens.train(tiny_params(images, MOST | setting))
    first, second = (run.state_dict(f"client-{number}") for number in (1, 2))
    differing = {key for key in first if not torch.equal(first[key], second[key])}
    assert {key.rpartition(".")[2] for key in differing} == own
    assert all("layer4" in key and (".bn" in key or "downsample.2" in key) for key in differing)
    for client, rows in run.predictions.groupby("client"):
        again = fedlens.predict(run.model_dir, rows["path"], client)
        np.testing.assert_allclose(again["p_benign"], rows["p_benign"], atol=1e-5)
    if "weight" in own:
        with pytest.raises(FedlensError, match="Name the site"):
            run.state_dict()
    else:
        assert not run.state_dict()["branch.0.backbone.layer4.0.bn1.running_mean"].any()


def test_one_fedbn_site_remembers_its_layers_up_to_the_kept_round(images):
    settings = {"data.partition.clients": 1, "train.rounds": 6, "train.lr": 0.03}
    settings |= {"model.freeze": "most", "train.select_metric": "loss", "train.optimizer": "sgd"}
    plain, _ = simulated(tiny_params(images, settings | {"train.lr": 0.5}))
    fedbn, _ = simulated(
        tiny_params(images, settings | {"train.lr": 0.5, "train.strategy": "fedbn"})
    )
    assert fedbn.kept[None].round == plain.kept[None].round < 5
    assert (fedbn.history["bytes/up"] < plain.history["bytes/up"]).all()
    np.testing.assert_allclose(
        fedbn.predictions["p_benign"], plain.predictions["p_benign"], atol=1e-3
    )


@pytest.mark.parametrize(
    "name", sweep([*STRATEGIES, "centralized"], ["fedadam", "scaffold", "fedbn", "ditto"])
)
def test_every_key_keeps_its_shape_and_dtype_and_a_rerun_is_identical(images, name):
    params = tiny_params(images, MOST | {"train.strategy": name})
    outcome, engine = simulated(params)
    arrays, built = outcome.kept[None].checkpoint.arrays, engine.untrained[("most",)].arrays
    assert all((a.shape, a.dtype) == (built[k].shape, built[k].dtype) for k, a in arrays.items())
    assert name in ("fedbn", "fedper") or arrays.keys() == built.keys()
    assert_identical(weights_of(params), arrays)
