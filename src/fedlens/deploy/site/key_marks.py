"""What each params key can do at a real site. A site refuses to run while any key is unmarked."""

from enum import StrEnum
from functools import cache

from fedlens.params.reference import all_keys


class Mark(StrEnum):
    OWN = "the site's own"
    CHECKED = "checked by the policy"
    NO_EFFECT = "without effect on what leaves"


# A name that ends in a full stop stands for all keys under it. Only what never reaches a site's
# code is marked that way, so that a new key of any other section has to be thought about.
_KEYS = {
    # `terms.py` replaces them with those of site.yaml.
    Mark.OWN: "data.sites. data.split.pin model.weights model.second.weights runtime.",
    Mark.CHECKED: " ".join((
        # Which images count: `terms.py` and `releases.py`.
        "data.sites.*.role data.hold_out data.relabel data.classes data.duplicates data.skip "
        "data.image.frame data.split.val data.split.test data.split.seed data.split.folds "
        "data.split.fold data.split.train_images model.most_masks",
        # What code runs, which mechanism holds, and how much a site or an image weighs: `terms.py`.
        "model.backbone model.options model.second.backbone model.second.options model.use "
        "train.method evaluate.metrics "
        "train.strategy train.options train.fraction train.weighting train.clients "
        "train.clients.*.lr train.clients.*.weight_decay train.lr train.backbone_lr "
        "train.weight_decay train.stages train.stages.*.lr train.stages.*.backbone_lr "
        "train.fedadagrad.eta_l train.fedyogi.eta_l train.fedadam.eta_l train.borrow.agreement "
        "train.borrow.by_site privacy.dp.unit privacy.dp.reproducible "
        "privacy.secure_aggregation.threshold privacy.secure_aggregation.fraction_bits",
        # What a run costs: `ledger.py`.
        "privacy.dp.epsilon privacy.dp.noise_multiplier privacy.dp.delta privacy.dp.clip "
        "privacy.dp.centring train.rounds train.local_epochs train.batch_size "
        "train.stages.*.from_round train.stages.*.local_epochs",
        # Which tasks a run needs: `plan.py`.
        "model.features model.freeze model.second.freeze model.standardize train.head_start "
        "train.start_from train.gram_matrices "
        "train.class_weights train.fine_tune.epochs train.closed_form.leave_sites_out "
        "train.closed_form.leave_groups_out "
        "train.standalone.solve evaluate.baselines evaluate.calibration.warm_up",
        # They change the values in a reply, and not which images are behind it or what it costs.
        # So the check of that reply's task holds for any of them.
        "seed data.positive data.image.size data.image.fit data.image.intensity "
        "data.image.window "
        "data.augment.recipe data.augment.views model.normalize "
        "model.lesion_contrast train.buffers train.optimizer "
        "train.momentum train.schedule train.min_lr train.stages.*.freeze "
        "train.stages.*.second_freeze train.fine_tune.lr train.fedprox.mu train.fedmri.mu "
        "train.fedmri.contrastive_weight train.fedmri.temperature train.ditto.mu "
        "train.borrow.amounts train.borrow.penalties train.closed_form.ridge "
        "train.closed_form.scale train.closed_form.penalties train.closed_form.choose_features "
        "train.select train.select_metric train.patience train.update_bits "
        "evaluate.resamples evaluate.unit "
        "evaluate.pooling evaluate.calibration.temperature evaluate.calibration.data "
        "evaluate.calibration.scope evaluate.calibration.sensitivity "
        "evaluate.calibration.specificity evaluate.calibration.operating_point "
        "evaluate.abstention.level evaluate.abstention.unfamiliar evaluate.abstention.tolerance",
    )),
    # Only the coordinator, a simulation or a report reads them.
    Mark.NO_EFFECT: (
        "export. deployment. tracking. ablation. tuning. data.partition. train.auto.goal "
        "train.fedadagrad.eta train.fedadagrad.tau train.fedadagrad.beta1 train.fedyogi.eta "
        "train.fedyogi.tau train.fedyogi.beta1 train.fedyogi.beta2 train.fedadam.eta "
        "train.fedadam.tau train.fedadam.beta1 train.fedadam.beta2 train.fedadam.bias_correction "
        "train.scaffold.eta train.median.trim evaluate.prevalence evaluate.subgroups "
        "evaluate.explained_images evaluate.learning_curve evaluate.report_images"
    ),
}  # fmt: skip
MARKS = {key: mark for mark, keys in _KEYS.items() for key in keys.split()}


def mark_of(key: str) -> Mark | None:
    sections = (name for name in MARKS if name.endswith(".") and f"{key}.".startswith(name))
    return MARKS.get(key) or MARKS.get(next(sections, ""))


@cache
def unmarked_keys() -> list[str]:
    """Of those that hold a value, and not other keys."""
    paths = [".".join(path) for path, _ in all_keys()]
    sections = {path.rpartition(".")[0] for path in paths}
    return [key for key in paths if key not in sections and mark_of(key) is None]
