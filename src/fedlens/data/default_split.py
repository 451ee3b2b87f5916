"""The split of a run whose params name none: one test set or, with few images, folds."""

import logging

from fedlens.data import cohort as reading
from fedlens.data.cohort import Cohort
from fedlens.data.splits import folds_for_few
from fedlens.params import Params, load_params
from fedlens.progress import log, quiet


def prepare(params: Params) -> Cohort:
    """Read every site, and decide each image's group, split and client, as `train` will.

    Args:
        params: Their `data` section says where the images are, and how to split them.

    Returns:
        A cohort, with its `manifest` and its `audit`.

    Examples:
        >>> import fedlens
        >>> cohort = fedlens.prepare(fedlens.example_params())
        >>> cohort.classes, cohort.clients
        (('benign', 'malignant'), ('north', 'south'))
        >>> int(cohort.manifest.groupby("group")["split"].nunique().max())
        1
    """
    return with_default_split(params)[1]


def with_default_split(params: Params) -> tuple[Params, Cohort]:
    """Read the data, and return it with params that name any folds that it is tested in."""
    cohort = reading.prepare(params)
    params = reading.with_kind(params, cohort.data.target.kind)
    is_named = params.data.split.model_fields_set - {"seed"} or cohort.has_own_split
    # Under DP, each fold would spend the budget again.
    if is_named or params.privacy.dp or not (folds := folds_for_few(cohort.manifest)):
        return params, cohort
    log.info(
        f"One split would test too few images, so all are tested in {folds} folds. For one split, "
        "set data.split.test to 0.1."
    )
    params = load_params(params, {"data.split.folds": folds})
    with quiet(logging.ERROR):  # The notes on the data have just been given.
        return params, reading.prepare(params)
