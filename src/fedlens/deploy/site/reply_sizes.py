"""A site sends an exact statistic only where it has enough patients for that many numbers."""

import math
from collections.abc import Iterable

import pandas as pd

from fedlens.data.images.masks import with_usable_masks
from fedlens.deploy.site.settings import SiteSettings
from fedlens.deploy.site.terms import refuse
from fedlens.federation.tasks import PATIENTS_PER_FEATURE, TASKS, Reads, Size
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import backbone_trains


def require_enough_patients(
    tasks: Iterable[str], rows: pd.DataFrame, params: Params, engine: Engine, settings: SiteSettings
) -> None:
    """Refuse any of these tasks whose reply would tell who trained."""
    network, policy = engine.network, settings.policy
    if settings.data.synthetic:  # They are nobody's.
        return
    asked = [TASKS[name] for name in tasks if TASKS[name].reads is Reads.TRAINING]
    for task in (task for size in PATIENTS_PER_FEATURE for task in asked if task.size is size):
        behind, width = rows[rows["split"] == "train"], len(network.head.feature_mean)
        if task.reads_masks:
            behind = with_usable_masks(behind, policy.min_count, params.model.most_masks)
            width = max(network.lesion_channels.values(), default=0)
        elif task.category == "train" and backbone_trains(params):
            width = engine.trainable_parameters
        least = math.ceil(PATIENTS_PER_FEATURE[task.size] * width)
        if not 0 < behind["group"].nunique() < least:
            continue
        wants = f"wants {least:,} training patients behind '{task.name}'"
        if task.size is Size.GRAM and not policy.gram_matrices:
            refuse(
                f"{wants}, since a Gram matrix of fewer gives them and their labels away",
                "Use auto, set train.gram_matrices=false to average the sites' heads",
            )
        if task.size is Size.WIDE and not (policy.exact_updates or params.privacy.dp):
            refuse(
                f"{wants}, since an exact update or mean of fewer tells who they are",
                "Use auto with no key of rounds, set privacy.dp.epsilon, have the site set "
                "policy.exact_updates=true",
            )
