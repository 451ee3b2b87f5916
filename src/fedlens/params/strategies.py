"""The options of each strategy. Each has its own section, so a study can swap strategies."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from fedlens.params.base import Options, added
from fedlens.params.model import BackboneName, public_name

StrategyName = Literal[
    "fedavg",
    "fedprox",
    "fedadagrad",
    "fedyogi",
    "fedadam",
    "fedmri",
    "fedbn",
    "scaffold",
    "fedper",
    "ditto",
    "median",
    "closed_form",
    "borrow",
    "centralized",
    "standalone",
    "auto",
]


class FedProxOptions(Options):
    mu: float = Field(0.01, ge=0)
    """Strength of the pull towards the global model."""


class FedMRIOptions(FedProxOptions):
    contrastive_weight: float = Field(0.01, ge=0)
    """Weight of the InfoNCE term."""
    temperature: float = Field(0.5, gt=0)
    """Divides the cosine similarities in that term."""


class AdaptiveOptions(Options):
    eta: float = Field(0.01, gt=0)
    """The server's learning rate."""
    eta_l: float = Field(1.0, gt=0)
    """Multiplies the local learning rates."""
    tau: float = Field(0.001, gt=0)
    """Added to the root of the second moment."""


class FedAdagradOptions(AdaptiveOptions):
    beta1: float = Field(0.0, ge=0, lt=1)
    """Decay of the first moment."""


class FedYogiOptions(AdaptiveOptions):
    beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of the first moment."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """Decay of the second moment."""


class FedAdamOptions(FedYogiOptions):
    bias_correction: bool = True
    """Correct the step as Flower does; false gives the rule of Reddi et al."""


class ScaffoldOptions(Options):
    eta: float = Field(1.0, gt=0)
    """The server's learning rate."""


class ClosedFormOptions(Options):
    ridge: float | None = Field(None, gt=0)
    """Penalty per image, as a multiple of the mean feature variance; chosen if left out."""
    scale: float | None = Field(None, gt=0)
    """Turns the regression's outputs into logits; chosen if left out."""
    penalties: tuple[Annotated[float, Field(gt=0)], ...] = added(())
    """What to choose `ridge` from, each times the features and divided by the training images."""
    leave_sites_out: bool = added(False)
    """Choose `ridge` by the AUC at each site of a head that is fitted without it."""
    choose_features: bool = added(False)
    """With `leave_sites_out`, also try each of `model.features` alone."""
    leave_groups_out: bool = added(False)
    """Also calibrate on each training group's score without it. Sites learn any Gram matrix."""


class BorrowOptions(Options):
    amounts: tuple[Annotated[float, Field(ge=0)], ...] = Field((0.0, 1.0, 2.0, 3.0), min_length=1)
    """The multiples of the others' mean head that a site tries; `[0]` is training alone."""
    penalties: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        (0.3, 1.0, 3.0, 10.0, 30.0), min_length=1
    )
    """The ridge penalties that a site tries, each times the number of features."""
    agreement: bool | None = None
    """Weigh a site's head down if its labels contradict the others'; on, unless sums are secure."""
    by_site: bool = False
    """In a simulation, also try each other site's head by itself."""


class MedianOptions(Options):
    trim: float = Field(0.5, ge=0, le=0.5)
    """The share of the sites that is dropped at each end, for each weight; 0.5 is the median."""


class DittoOptions(Options):
    mu: float = Field(0.1, ge=0)
    """Strength of the pull of a site's own model towards the global one."""


class StandaloneOptions(Options):
    solve: bool = False
    """Each site solves for its head as `borrow` does. The baseline of `borrow` always does."""


class AutoOptions(Options):
    goal: Literal["own_sites", "new_site"] = "own_sites"
    """Whether the model is meant for the sites that train it, or for another hospital."""
    backbones: tuple[BackboneName, ...] = added((), max_length=16)
    """Choose `model.backbone` among these, by how well a head does on patients left out."""

    @field_validator("backbones")
    @classmethod
    def _told_apart(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(map(public_name, names))) < len(names):
            raise ValueError("two have one name; give each once, and each folder a name of its own")
        return names
