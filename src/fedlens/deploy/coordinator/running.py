"""One deployed run, from the survey of the sites to its report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fedlens.data.classes import choose_positive
from fedlens.deploy.coordinator import admission
from fedlens.deploy.coordinator.calibration import Calibrating
from fedlens.deploy.coordinator.figures import Figures
from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.coordinator.retrying_grid import RetryingGrid
from fedlens.deploy.coordinator.rounds import DeployedRounds
from fedlens.deploy.coordinator.scoring import Scorer
from fedlens.deploy.processes import alone_with
from fedlens.deploy.wire import run_header
from fedlens.errors import FederationError, ParamsError, listed
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.evidence import Evidence, Roster, SiteFacts
from fedlens.experiments.recording import introduce, publish, run_rounds, write_run
from fedlens.experiments.redaction import flatten, shareable_params
from fedlens.experiments.rounds import Outcome
from fedlens.experiments.run import DEPLOYED_TAG, EVIDENCE, SUMMARY, Run, load_run, write_summary
from fedlens.experiments.tracking import Tracker, reopened, tracked_run
from fedlens.experiments.workspace import key_for, open_workspace
from fedlens.federation.channel import Channel, Traffic, ask_each_node
from fedlens.federation.server import Row, agreement, connect
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.checks import require_known_names
from fedlens.params.unused import unused_settings
from fedlens.progress import log
from fedlens.storage.files import signature, staged, writing
from fedlens.storage.locations import runs_folder
from fedlens.strategies import sums_securely
from fedlens.strategies.protocol import Task


def run_deployed(folder: CoordinatorFolder, params: Params) -> Run:
    """`params` come from `deployed_params`. The same call goes on with a run that has stopped."""
    for sentence in unused_settings(params):
        log.warning(sentence)
    with _connected(folder, params, list(params.data.sites)) as grid:
        rounds, roster, positive = _survey(grid, params)
        classes, sites = tuple(rounds.classes), roster.sites.values()
        fingerprint = signature([(facts.name, facts.fingerprint) for facts in sites])
        synthetic = any(facts.synthetic for facts in sites)
        name, tags = introduce(params, rounds.engine, fingerprint, synthetic)
        key = signature(key_for(params, [fingerprint, classes]), params.tracking.model_dump())
        tags[DEPLOYED_TAG] = "true"

        def note_round(row: Row) -> None:
            folder.note("run", {"stage": f"round {row['round']} of {params.train.last_round}"})

        with open_workspace(key) as workspace:
            with tracked_run(workspace, params.tracking.experiment, name, tags) as tracker:
                tracker.log_params(flatten(shareable_params(params)))
                grid.header |= run_header(tracker.run_id, classes, positive)
                channel = connect(grid, params, agreement(classes, roster.frozen_digest))
                rounds.meet(channel, roster, positive)
                figures = None
                if not (runs_folder() / tracker.run_id).exists():
                    outcome = run_rounds(rounds, workspace, tracker, note_round)
                    scorer = _scorer(channel, rounds.roster, params, classes, positive)
                    figures = Figures(scorer, params.evaluate)
                    _store(tracker.run_id, rounds, outcome, figures, fingerprint)
                run = load_run(tracker.run_id)
                tracker.log_file(run.folder / EVIDENCE)
                run = publish(run, tracker, True, Evidence.read(run.folder).results)
                folder.note("run", {"stage": "evaluation"})
                _gather_evidence(run, channel, tracker, figures)
            workspace.remove()
    return run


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
        grid.header |= run_header(run_id, bundle.classes, bundle.positive)
        channel = connect(grid, run.params, agreement(bundle.classes, roster.frozen_digest))
        scorer = _scorer(channel, roster, run.params, bundle.classes, bundle.positive)
        figures = Figures(scorer, run.params.evaluate)
        _gather_evidence(run, channel, tracker, figures)
        run = replace(run, metrics=run.metrics | figures.metrics)
        with writing(run.folder):
            write_summary(run, run.folder / SUMMARY, run.params.model_dump(mode="json"))
        run = publish(run, tracker, True, figures.evidence.results)
        tracker.finish_with(figures.metrics)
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


def _survey(grid: RetryingGrid, params: Params) -> tuple[DeployedRounds, Roster, str | None]:
    log.info(f"Surveying {listed(list(params.data.sites))}")
    reports = ask_each_node(grid, Task("survey"), Traffic())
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
    positive = choose_positive(classes, params.data.positive)
    require_known_names(params.train, classes, list(sites))
    rounds = DeployedRounds(params, classes, Engine(params, len(classes)))
    start = rounds.start
    roster = Roster(
        sites=sites, frozen_digest=start.frozen_digest, personal=start.personal, shared=start.shared
    )
    admission.require_workable(roster, params, positive)
    return rounds, roster, positive


def _scorer(
    channel: Channel, roster: Roster, params: Params, classes: tuple[str, ...], positive: str | None
) -> Scorer:
    resamples = params.evaluate.resamples
    return Scorer(channel, roster, classes, positive, resamples, sums_securely(params))


def _store(
    run_id: str, rounds: DeployedRounds, outcome: Outcome, figures: Figures, fingerprint: str
) -> None:
    metrics = outcome.metrics | figures.metrics
    metrics["model/trainable_share"] = rounds.engine.trainable_share
    folder, params = runs_folder() / run_id, rounds.params
    secure, notes = sums_securely(params), outcome.notes + figures.notes
    run = Run(run_id, folder, params, metrics, notes, fingerprint, "", False, secure, True)
    evidence = figures.evidence
    with writing(folder), staged(folder) as scratch:
        write_run(run, rounds, outcome, scratch)
        evidence.write(scratch)


def _gather_evidence(run: Run, channel: Channel, tracker: Tracker, figures: Figures | None) -> None:
    evidence, bundle = Evidence.read(run.folder), run.bundle
    scorer = _scorer(channel, evidence.roster, run.params, bundle.classes, bundle.positive)
    figures = figures or Figures(scorer, run.params.evaluate)
    evidence = figures.evidence
    log.info("Comparing each site's result with training alone")
    comparison, notes = figures.comparison()
    log.info("Calibrating")
    calibration = Calibrating(run, scorer, figures.split).run()
    more = {"comparison": comparison, "notes": tuple(notes), "calibration": calibration}
    tracker.log_file(evidence.model_copy(update=more).write(run.folder))
