"""The schema: the one place where a setting and its default live."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from fedlens.params.base import Name, Section, absolute
from fedlens.params.data import Data

Freeze = Literal["none", "early", "partial", "most", "full"]


class Model(Section):
    backbone: Name = "resnet18.a1_in1k"
    """A timm architecture, with its weights tag."""
    weights: Name = "pretrained"
    """`pretrained` (from the Hugging Face hub), `random`, or the path of a weights file."""
    freeze: Freeze = "full"
    """Freezes 0, 25, 50, 75 or 100% of the backbone's layers, from the input up."""
    standardize: bool = True
    """Standardise a fully frozen backbone's features by the federation's mean and variance."""

    @field_validator("weights")
    @classmethod
    def _absolute_file(cls, weights: str) -> str:
        return weights if weights in ("pretrained", "random") else str(absolute(Path(weights)))

    @property
    def weights_file(self) -> Path | None:
        return None if self.weights in ("pretrained", "random") else Path(self.weights)


class Train(Section):
    strategy: Literal["fedavg", "centralized", "standalone"] = "fedavg"
    """How the clients' training is combined."""
    rounds: int = Field(20, ge=1)
    """Rounds of federation."""
    local_epochs: int = Field(3, ge=1)
    """Passes over a client's training images in each round."""
    batch_size: int = Field(32, ge=1)
    """Images in a training step."""
    lr: float = Field(0.001, gt=0)
    """Learning rate of Adam, which starts afresh in each round."""
    weight_decay: float = Field(0.0, ge=0)
    """L2 penalty."""
    select: Literal["best", "last"] = "best"
    """Keep the round that is best on pooled validation data, or the last."""
    select_metric: Literal["auc", "accuracy", "f1_macro", "loss"] = "auc"
    """What `best` means; a tie goes to the lower validation loss."""


class Evaluate(Section):
    baselines: tuple[Literal["standalone", "centralized"], ...] = ("standalone", "centralized")
    """What `fedlens.compare`, and so the training notebook, trains beside the run."""
    resamples: int = Field(1000, ge=100, le=100_000)
    """Bootstrap resamples, by group, behind each 95% interval."""


class Runtime(Section):
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` (CUDA, then Apple MPS, then the CPU), `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "float32", "mixed"] = "auto"
    """`auto` is mixed precision on CUDA and float32 elsewhere."""
    cache_gb: float = Field(20.0, ge=0)
    """Cap on the disk cache of images and activations; 0 turns caching off."""


class Tracking(Section):
    experiment: Name = "fedlens"
    """The MLflow experiment."""
    run_name: Name | None = None
    """The run's name in MLflow; made from the strategy and backbone if left out."""


class Params(Section):
    seed: int = 42
    """Seed of training: shuffling, augmentation, dropout and random weights."""
    data: Data
    model: Model = Model()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    runtime: Runtime = Runtime()
    tracking: Tracking = Tracking()
