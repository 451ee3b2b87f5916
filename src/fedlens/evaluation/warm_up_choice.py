"""Whether a BatchNorm warm-up is kept."""

from collections.abc import Mapping

from fedlens.analysis.intervals import Estimate

Scores = Mapping[str, Estimate]


def judge_warm_up(
    what: str, scores: tuple[Scores, Scores] | None, always: bool
) -> tuple[bool, str]:
    """The choice and a note, from validation scores before and after, if there are enough."""
    if scores is None:
        ending = "kept unchecked" if always else "not kept"
        return always, f"{what}: there are too few validation images to judge, so it is {ending}."
    old, new = scores
    gain = new["auc"].value - old["auc"].value
    helps = (new["loss"] - old["loss"]).interval[1] < 0 and gain >= 0
    harms = gain < 0 and new["loss"].value > old["loss"].value
    verdict = "helps" if helps else "harms it" if harms else "makes no sure difference"
    ending = "kept" if helps else "kept only because warm_up is always" if always else "not kept"
    return helps or always, (
        f"{what}: validation AUC goes from {old['auc'].value:.3f} to {new['auc'].value:.3f}, "
        f"and loss from {old['loss'].value:.3f} to {new['loss'].value:.3f}. Warm-up {verdict}, "
        f"and is {ending}."
    )
