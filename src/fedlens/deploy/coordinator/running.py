"""One deployed run, from the survey of the sites to its report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedlens.data.classes import choose_positive
from fedlens.data.covariates import agreed
from fedlens.deploy.coordinator import admission
from fedlens.deploy.coordinator.evidence import gather_evidence
from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.coordinator.retrying_grid import RetryingGrid
from fedlens.deploy.coordinator.rounds import DeployedRounds, meet
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.deploy.processes import alone_with
from fedlens.deploy.site.survey import Survey
from fedlens.deploy.wire import study_header
from fedlens.errors import FederationError, ParamsError, listed
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.experiments.auto import choose
from fedlens.experiments.evidence import Evidence, SiteFacts
from fedlens.experiments.lifecycle import TrackingOptions, run_and_store
from fedlens.experiments.plan import with_encoding
from fedlens.experiments.recording import publish
from fedlens.experiments.run import Run, load_run, write_summary
from fedlens.experiments.tracking import reopened
from fedlens.federation.channel import ask_each_node
from fedlens.federation.sites import Traffic
from fedlens.methods.coordinator import Row
from fedlens.params import Params
from fedlens.params.checks import require_known_names, require_known_sites
from fedlens.params.unused import unused_settings
from fedlens.progress import log
from fedlens.storage.files import writing
from fedlens.storage.run_index import SUMMARY


def run_deployed(folder: CoordinatorFolder, params: Params) -> Run:
    """Run a study at the real sites.

    `params` come from `deployed_params`. The same call goes on with a run that has stopped.
    """
    for sentence in unused_settings(params):
        log.warning(sentence)

    def note_round(row: Row) -> None:
        last = rounds.params.train.last_round
        stage = "evaluation" if row["round"] == last else f"round {row['round']} of {last}"
        folder.note("run", {"stage": stage})

    with _connected(folder, params, list(params.data.sites)) as grid:
        rounds = _survey(grid, params)
        return run_and_store(rounds, TrackingOptions(), note_round)


def evaluate_again(folder: CoordinatorFolder, run_id: str, overrides: Overrides) -> Run:
    """Ask the sites anew, with other settings under `evaluate`."""
    run = load_run(run_id)
    if not run.deployed:
        raise ParamsError(f"Run {run_id} was simulated. Use make evaluate RUN={run_id}.")
    earlier = Evidence.read(run.folder)
    run = with_settings(with_settings(run, {"evaluate": earlier.settings.model_dump()}), overrides)
    roster, bundle = earlier.roster, run.bundle
    admission.require_scorable(roster, run.params, bundle.positive)
    with _connected(folder, run.params, roster.scoring) as grid, reopened(run_id) as tracker:
        channel = meet(grid, run.params, run_id, bundle, roster)
        scores = SiteScores(channel, roster, bundle.target, run.params.evaluate)
        gather_evidence(run, scores, tracker)
        with writing(run.folder):
            write_summary(run, run.folder / SUMMARY, run.params.model_dump(mode="json"))
        run = publish(run, tracker, with_model=True)
        tracker.finish_with({})
    return run


@contextmanager
def _connected(
    folder: CoordinatorFolder, params: Params, sites: Sequence[str]
) -> Iterator[RetryingGrid]:
    if removed := [name for name in sites if name not in folder.sites]:
        raise FederationError(f"{listed(removed)} took part, and is no longer added. Add it again.")
    busy = "This coordinator is at another run. Wait for it, or end it with Ctrl-C."
    with alone_with(folder.lock("run"), busy), (link := folder.link()).grid() as flower:
        folder.note("run", {"stage": "meeting the sites"})
        grid = RetryingGrid(link, flower, params, sites)
        grid.wait_for_all()
        yield grid


def _survey(grid: RetryingGrid, params: Params) -> DeployedRounds:
    log.info(f"Surveying {listed(list(params.data.sites))}")
    reports = ask_each_node(grid, Survey(), Traffic())
    sites = {
        grid.names[node]: SiteFacts.model_validate_json(str(report["facts"]))
        for node, report in reports.items()
    }
    for name, facts in sites.items():
        if facts.name != name:
            raise FederationError(
                f"Site '{name}' now calls itself '{facts.name}'. Undo that there."
            )
        log.info(f"  {name}: {', '.join(f'{n:,} {split}' for split, n in facts.images.items())}")
    classes = admission.agreed_classes(sites, params)
    positive = choose_positive(classes, params.data)
    params = with_encoding(params, agreed(params.data, {n: f.columns for n, f in sites.items()}))
    require_known_names(params.train, classes, list(sites))
    require_known_sites(params.data.split, list(sites))
    choice, insisting = None, any(facts.requires_secure_sums for facts in sites.values())
    if insisting:
        params = admission.with_secure_sums(params)
    if params.train.strategy == "auto":
        summaries = [facts.summary for facts in sites.values() if facts.summary]
        params, choice = choose(params, summaries, are_sites=True, hides_each=insisting)
    grid.header |= study_header(params)
    rounds = DeployedRounds(grid, params, sites, classes, positive)
    rounds.choice = choice
    return rounds
