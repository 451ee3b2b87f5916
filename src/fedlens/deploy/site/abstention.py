"""A real site's part in the limits for abstaining, with its own copy of the model."""

from functools import cache, partial

from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.site.terms import refuse
from fedlens.experiments.run import MODEL
from fedlens.federation.abstention.private import abstention_site
from fedlens.models.adjustment import Adjustment, read_calibration
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import limits_in, write_limits
from fedlens.storage.files import writing
from fedlens.strategies.protocol import Handlers, Reply, Report

_TASKS = ("usual_training_images", "usual_validation_images", "usual_scores", "count_answers")


def abstention_handlers(run: SiteRun) -> Handlers:
    return {task: partial(_answer, run, task) for task in _TASKS} | {
        "keep_limits": partial(_keep, run)
    }


def _answer(run: SiteRun, task: str, arrays: Arrays, config: Report) -> Reply:
    policy, bundle = run.settings.policy, Bundle.open(run.folder / MODEL)
    # The mean likeness to a point of the coordinator's choice is a sum of features too.
    asks_features = config.get("features") or (task == "usual_scores" and arrays)
    if asks_features and not policy.sends_feature_sums:
        refuse("rules out sums of features", "Set evaluate.abstention.unfamiliar=null")
    stored = read_calibration(bundle.folder) if config["calibrated"] else None
    adjustment = stored[1][None] if stored else Adjustment()
    if "shared" in config:
        adjustment = Adjustment.model_validate_json(str(config["shared"]))

    @cache
    def load() -> Engine:
        if "shared" in config:
            return OwnModels(run).shared_engine()
        (network := bundle.network()).restore(adjustment.statistics)
        engine = Engine(run.params, len(run.classes), network)
        engine.load({}, engine.widest_cut)
        return engine

    model = (run.classes, bundle.positive_index, load, adjustment)
    site = abstention_site(run.held_out_noise, run.site.released, *model, policy.min_count)
    return site.handlers()[task](arrays, config)


def _keep(run: SiteRun, arrays: Arrays, config: Report) -> Reply:
    with writing(folder := run.folder / MODEL):
        write_limits(folder, limits_in(arrays), {})
    return Reply()
