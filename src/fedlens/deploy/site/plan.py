"""The tasks that a study's params call for. A site answers no other in that run."""

from fedlens.federation.tasks import TASKS, Cost, Reads
from fedlens.params import Params
from fedlens.params.schedule import centres_features
from fedlens.plugins import is_plugin
from fedlens.strategies import sums_securely

_ALWAYS = (
    "survey describe resume validate keep_model own_metrics count_scores resample_scores "
    "keep_calibration usual_scores keep_limits"
)


def certain_tasks(params: Params, trains: bool) -> list[str]:
    """Return those that can be checked before a run. A strategy of one's own may need none."""
    return [] if is_plugin(params.train.strategy) else planned_tasks(params, trains)


def planned_tasks(params: Params, trains: bool) -> list[str]:
    """In the table's order. A strategy that the site has listed as its own may ask for any."""
    train, dp, secure = params.train, params.privacy.dp, sums_securely(params)
    locates, borrows = "lesion" in params.model.features, train.solves_at_sites
    solves, agreement = train.solves_a_head and not borrows, train.borrow.agreement
    averages = train.averages_heads and not dp
    pools_sums, pools_heads = solves and not averages, solves and averages
    lesion_sums = "lesion_heads" if averages else "lesion_products"
    needs = {
        _ALWAYS: True,
        "noisy_lesion_sums" if dp else f"{lesion_sums} healthy_peaks": locates,
        "usual_training_images try_scaling count_answers": not dp,
        "usual_validation_images noisy_scores": dp,
        "own_lesion_metrics": locates,
        "moments": centres_features(params),
        "count_classes": train.class_weights == "balanced",
        "noisy_products" if dp else "products": pools_sums,
        "leave_out": pools_sums and train.closed_form.leave_sites_out,
        "leave_groups_out": pools_sums and train.closed_form.leave_groups_out,
        "try_penalties site_head": pools_heads,
        "score_left_out": pools_heads and train.closed_form.leave_groups_out,
        "own_heads borrow": borrows,
        "agreeing_heads": borrows and (not secure if agreement is None else agreement),
        "try_heads": train.solves_a_head and not dp,
        "train": not train.closed_form_only,
        "fine_tune": train.fine_tunes,
        "budget account": dp,
        "offer_keys share_keys unmask": secure,
        "train_alone": "standalone" in params.evaluate.baselines,
        "warm_up try_statistics": params.evaluate.calibration.warm_up != "never" and not dp,
    }
    wanted = {task for tasks, needed in needs.items() if needed for task in tasks.split()}
    return [
        name
        for name, task in TASKS.items()
        if name in wanted or is_plugin(train.strategy)
        if (trains or task.reads is not Reads.TRAINING) and not (dp and task.cost is Cost.REFUSED)
    ]
