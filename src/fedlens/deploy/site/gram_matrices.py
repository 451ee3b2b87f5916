"""A site sends an exact Gram matrix only where its patients far outnumber the features."""

from collections.abc import Iterable

import pandas as pd

from fedlens.data.images.masks import with_usable_masks
from fedlens.deploy.site.settings import Policy
from fedlens.deploy.site.terms import refuse
from fedlens.federation.tasks import PATIENTS_PER_FEATURE, TASKS, Size
from fedlens.models.network import Network
from fedlens.params import Params


def require_enough_patients(
    tasks: Iterable[str], rows: pd.DataFrame, params: Params, network: Network, policy: Policy
) -> None:
    """Refuse any of these tasks whose Gram matrix would tell who trained, and their labels."""
    for task in (TASKS[name] for name in tasks if TASKS[name].size is Size.GRAM):
        behind, width = rows[rows["split"] == "train"], len(network.head.feature_mean)
        if task.reads_masks:
            behind = with_usable_masks(behind, policy.min_count, params.model.most_masks)
            width = max(network.lesion_channels.values(), default=0)
        least = PATIENTS_PER_FEATURE * width
        if 0 < behind["group"].nunique() < least and not policy.gram_matrices:
            refuse(
                f"wants {least:,} training patients behind '{task.name}', since a Gram matrix of "
                "fewer gives them and their labels away",
                "Use auto, set train.gram_matrices=false to average the sites' heads",
            )
