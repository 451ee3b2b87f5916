"""The table of site tasks, against what sites answer."""

from dataclasses import replace

import pytest

import fedlens
from fedlens import FedlensError
from fedlens.experiments.simulation import Simulation
from fedlens.federation.client import Site
from fedlens.federation.tasks import TASKS, Cost, Reads, task_table
from fedlens.models.engine import Engine
from fedlens.strategies.protocol import Reply, Task
from tests.helpers import REPOSITORY, simulated, tiny_params
from tests.local_sites import LocalSites

BRIEF = {"train.rounds": 1, "evaluate.baselines": [], "evaluate.calibration.warm_up": "never"}


class Asking(fedlens.Strategy):
    class Options(fedlens.Options):
        task: str

    def run_round(self, sites, start, this):
        sites.ask(Task(self.options.task))


def test_the_docs_have_the_table():
    assert task_table() in (REPOSITORY / "docs" / "site-tasks.md").read_text()


def test_no_training_image_is_read_for_free():
    costs = {task.cost for task in TASKS.values() if task.reads is Reads.TRAINING}
    assert costs == {Cost.CHARGED, Cost.REFUSED, Cost.BY_POLICY}


@pytest.mark.slow
def test_a_real_site_answers_each_row_and_sends_arrays_only_in_sums(tmp_path, monkeypatch):
    sites = LocalSites(tmp_path, monkeypatch).add("a").add("b")
    answered = {"survey"}
    heads = {"train.strategy": "closed_form", "train.gram_matrices": False}
    for more in (
        {"train.strategy": "borrow"},
        heads,
        {"privacy": {"dp": {}, "secure_aggregation": {}}},
    ):
        sites.sent.clear()
        sites.run(BRIEF | more)
        answered |= set(sites.handlers["a"]._current[1])
    assert answered == set(TASKS)
    summed = {task.message_type: task.summed for task in TASKS.values()}
    assert all(bool(arrays) == summed[kind] for _, kind, arrays, _ in sites.sent)

    def rename(site, message):
        message.metadata.__dict__["_message_type"] = "query.own_layers"

    sites.on_message = rename
    with pytest.raises(FedlensError, match=r"'query\.own_layers' is not in its table"):
        sites.run()


@pytest.mark.parametrize(
    ("task", "message"),
    [("own_layers", "not in the table of site tasks"), ("survey", "in this kind of run")],
)
def test_a_task_outside_the_table_or_the_run_is_refused(images, task, message):
    with pytest.raises(FedlensError, match=message):
        simulated(tiny_params(images, {"train.strategy": Asking, "train.options.task": task}))


@pytest.mark.slow
@pytest.mark.parametrize("cost", [Cost.CHARGED, Cost.REFUSED])
def test_under_dp_a_new_task_is_refused_until_it_pays(images, tmp_path, monkeypatch, cost):
    honest = Site.handlers
    monkeypatch.setitem(TASKS, "peek", replace(TASKS["products"], name="peek", cost=cost))
    monkeypatch.setattr(
        Site, "handlers", lambda site, more: honest(site, {"peek": lambda *_: Reply()})
    )
    params = tiny_params(images, {"privacy.dp": {}})
    handlers = Simulation(params, fedlens.prepare(params), Engine(params, 2)).open_sites(tmp_path)
    with pytest.raises(FedlensError, match="refuses 'peek'"):
        handlers[0]["peek"]({}, {})
