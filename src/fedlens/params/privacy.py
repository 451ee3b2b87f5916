"""The `privacy` section: differential privacy at each site, and secure aggregation between them."""

from typing import Any, Literal

from pydantic import Field, field_validator

from fedlens.params.base import Section
from fedlens.params.train import Train

Unit = Literal["group", "patient", "image"]
DEFAULT_EPSILON = 8.0
SITE_EPSILON = 4.0
"""What a real site allows by default, over all its studies."""
MIN_COUNT = 5
"""The fewest groups behind a figure that a real site sends, by default."""
EPSILON_TO_SPARE = 0.97
"""Of what a site has left. Sampled steps add up a little differently from one release."""
LESION_SHARE = 0.2
"""Of the budget, where there is a lesion head."""
# Noise makes validation figures a poor guide, and is drowned by large batches and few, long steps.
TRAIN_DEFAULTS_UNDER_DP: dict[str, Any] = {"select": "last", "batch_size": 1024}
HEAD_LR_UNDER_DP = {"adam": 0.02, "adamw": 0.02, "sgd": 0.5}
DEFAULTED_UNDER_DP = (*TRAIN_DEFAULTS_UNDER_DP, "lr")


class DifferentialPrivacy(Section):
    epsilon: float | None = Field(None, ge=0.01, le=1000)
    """Each site's budget for the whole run; 8 if there is no `noise_multiplier` either."""
    noise_multiplier: float | None = Field(None, ge=0.05, le=10_000)
    """Noise as a multiple of `clip`; if left out, the least that keeps within `epsilon`."""
    delta: float = Field(1e-5, ge=1e-10, le=0.1)
    """The chance that the guarantee fails. Keep it below one over a site's size."""
    clip: float = Field(1.0, gt=0)
    """The greatest norm of one image's gradient."""
    unit: Unit = "group"
    """What the guarantee hides: a patient with any copies of their images, one id, or one image."""
    centring: float = Field(0.15, ge=0, le=0.5)
    """Share of the budget for the mean of frozen features; 0 leaves them uncentred."""
    reproducible: bool = False
    """Seed the noise and the sampling. The run and its model then carry no guarantee."""

    @property
    def budget(self) -> float | None:
        return self.epsilon or (None if self.noise_multiplier else DEFAULT_EPSILON)

    def refuse_unaccounted(self, train: Train) -> None:
        if train.strategy == "ditto" or train.fine_tunes:
            raise ValueError(
                "ditto and train.fine_tune give each site a model that is trained with no noise, "
                "which privacy.dp does not cover. Use fedper or fedbn, or leave privacy.dp out"
            )
        if train.trains_alone and train.solves_at_sites:
            raise ValueError(
                "train.standalone.solve gives each site a model with no noise, which privacy.dp "
                "does not cover. Leave one out"
            )
        if train.solves_a_head and train.closed_form.leave_sites_out:
            raise ValueError(
                "leave_sites_out uses exact sums of features, which privacy.dp does not cover. "
                "Leave it out, or use privacy.secure_aggregation in the place of privacy.dp"
            )
        if train.strategy == "borrow" and (train.borrow.by_site or train.borrow.agreement):
            raise ValueError(
                "under privacy.dp, a site lends one head, once. Leave train.borrow.by_site and "
                "train.borrow.agreement out"
            )
        if train.solves_a_head and train.in_rounds:
            raise ValueError(
                "under privacy.dp, a closed-form head takes the whole budget, and leaves none for "
                "rounds. Set train.strategy to closed_form, or leave train.head_start out"
            )
        if train.class_weights in ("balanced", "per_client"):
            raise ValueError(
                f"train.class_weights={train.class_weights} counts the private labels, which "
                "privacy.dp does not cover. Give weights from what is public, as in {rare: 3}"
            )


class SecureAggregation(Section):
    threshold: float = Field(0.8, gt=0.5, le=1)
    """Share of a sum's sites, rounded up, that must stay to its end: a strict majority."""
    fraction_bits: int = Field(28, ge=8, le=48)
    """Binary digits after the point. Each one fewer doubles the range and the rounding error."""


class Privacy(Section):
    dp: DifferentialPrivacy | None = None
    secure_aggregation: SecureAggregation | None = None

    @field_validator("dp", "secure_aggregation", mode="before")
    @classmethod
    def _true_means_defaults(cls, value: Any) -> Any:
        word = str(value).lower() if isinstance(value, bool | str) else None  # YAML gives text.
        return {} if word == "true" else None if word == "false" else value
