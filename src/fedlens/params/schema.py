"""The schema: the one place where a setting and its default live."""

from contextlib import suppress
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedlens.params.base import Name, Section
from fedlens.params.data import Data, Image
from fedlens.params.evaluate import Aim, Evaluate
from fedlens.params.export import Export
from fedlens.params.model import GIVEN_FEATURES, LAST_ONLY, VECTOR_SIDE, Model, folder_of
from fedlens.params.privacy import (
    DEFAULTED_UNDER_DP,
    HEAD_LR_UNDER_DP,
    TRAIN_DEFAULTS_UNDER_DP,
    Privacy,
)
from fedlens.params.segmentation import (
    DECODER_DEFAULTS,
    DECODER_DEFAULTS_UNDER_DP,
    DICE_OF_ALL,
    FRAMES_THAT_TRAIN,
    features_for_masks,
)
from fedlens.params.studies import Ablation, Tuning
from fedlens.params.target import DEFAULT_METRICS
from fedlens.params.train import ITERATIVE, Train
from fedlens.plugins import is_plugin


class Deployment(Section):
    timeout: float = Field(3600.0, gt=0, le=1e7)
    """Seconds in which a real site must answer one message, such as a round's training."""
    rejoin: float = Field(300.0, ge=0)
    """Seconds to wait for a real site that is offline."""
    min_sites: int | None = Field(None, ge=1)
    """Go on while this many real sites answer. If left out: all, or a secure sum's threshold."""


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
    """The frozen settings of a run. `load_params(params, overrides)` gives a changed copy.

    Attributes:
        seed: Of training.
        data, model, train, privacy, evaluate, export, runtime, deployment, tracking, ablation,
            tuning: The sections of a params file.
    """

    seed: int = 42
    """Seed of training: shuffling, augmentation, dropout and random weights."""
    data: Data
    model: Model = Model()
    train: Train = Train()
    privacy: Privacy = Privacy()
    evaluate: Evaluate = Evaluate()
    export: Export = Export()
    runtime: Runtime = Runtime()
    deployment: Deployment = Deployment()
    tracking: Tracking = Tracking()
    ablation: Ablation = Ablation()
    tuning: Tuning = Tuning()

    @property
    def own_classes(self) -> list[str]:
        """The user's strategy, method, backbones, metrics and loss, as `module:Class`."""
        train, backbones = self.train, (branch.backbone for branch in self.model.branches)
        names = [train.strategy, *backbones, *train.auto.backbones, train.method, train.loss]
        names += self.evaluate.own_metrics
        return [name for name in names if name and is_plugin(name)]

    @property
    def weights_paths(self) -> list[Path]:
        """The local files and folders that its weights can come from."""
        named = (branch.weights_path for branch in self.model.branches)
        return [*filter(None, [*named, *map(folder_of, self.train.auto.backbones)])]

    @property
    def covariates(self) -> tuple[str, ...]:
        """Those that the head sees."""
        return () if self.model.inputs == "images" else self.data.covariates

    @property
    def segments(self) -> bool:
        """Whether the model predicts masks."""
        return self.data.target.kind == "mask"

    @property
    def has_given_features(self) -> bool:
        """Whether features that were computed elsewhere stand in for the images."""
        return self.model.backbone == GIVEN_FEATURES

    @property
    def sums_securely(self) -> bool:
        """Whether sums are masked. A baseline has one party, with nobody to hide among."""
        return self.privacy.secure_aggregation is not None and self.train.federates

    @property
    def borrows_privately(self) -> bool:
        """Whether only the shared model is private, and each site has an own one without noise."""
        return self.privacy.dp is not None and self.train.solves_at_sites

    @property
    def aim(self) -> Aim | None:
        """What the operating point aims at. A model for a new site gets the wider margin."""
        aim = self.evaluate.calibration.aim
        return aim and aim._replace(by_group=self.train.auto.goal == "new_site")

    @property
    def dp_defaults(self) -> list[str]:
        """The keys of `train` that follow DP. A baseline without DP has other defaults for them."""
        return [key for key in DEFAULTED_UNDER_DP if key not in self.train.model_fields_set]

    @classmethod
    def stored(cls, tree: dict[str, Any], dp_defaults: list[str]) -> Self:
        """Read params that were stored with every key, and with their `dp_defaults`."""
        # Runs from before there were targets had classes, whatever their folders look like.
        params = cls.model_validate(tree | {"data": {"target": {"kind": "classes"}} | tree["data"]})
        params.train.model_fields_set.difference_update(dp_defaults)
        return params

    def __repr__(self) -> str:
        return f"Params({self.model_dump(mode='json', exclude_unset=True)})"

    __str__ = __repr__

    @model_validator(mode="before")
    @classmethod
    def _a_table_of_features_is_its_own_sheet(cls, tree: Any) -> Any:
        with suppress(AttributeError, KeyError, TypeError):  # The fields say what else is wrong.
            if tree["model"]["backbone"] == GIVEN_FEATURES:
                tree = deepcopy(tree)
                for source in tree["data"]["sites"].values():
                    if isinstance(source, dict) and isinstance(source.get("sheet"), dict):
                        source["sheet"].setdefault("path", source["path"])
        return tree

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._fit_the_target()
        if self.has_given_features:
            self._fit_given_features()
        if self.train.method and self.train.head_start == "zero":
            self._default_training(strategy="closed_form")
        elif self._describes_rounds():
            self._default_training(strategy="fedavg")
        is_named = self.train.strategy == "auto" or "backbone" in self.model.model_fields_set
        if self.train.auto.backbones and not is_named:
            raise ValueError(
                f"only auto chooses among train.auto.backbones, and not {self.train.strategy}. "
                "Set train.strategy=auto, or name one of them as model.backbone"
            )
        if self.segments:
            self._default("model", features=features_for_masks(self.model, self.train))
            self._default_training(**DECODER_DEFAULTS)
            self._default("data.image", most_frames=FRAMES_THAT_TRAIN)
        elif "patches" in self.model.features:
            raise ValueError("the features patches are for masks. Set data.target.kind to mask")
        if self.train.method and (self.train.solves_at_sites or not self.train.solves_a_head):
            raise ValueError(
                f"train.method has no part in {self.train.strategy}. Leave train.strategy out, or "
                "start rounds from the method's head with train.head_start=closed_form"
            )
        second = self.model.second
        if second is None and any(stage.second_freeze for stage in self.train.stages):
            raise ValueError("a stage sets second_freeze, and there is no model.second; add one")
        levels = set(
            self.model.in_use(self.model.freeze, (second and second.freeze) or self.model.freeze)
        )
        if not self.train.in_rounds and levels != {"full"}:
            raise ValueError(
                "closed_form and borrow fit a head on frozen features. Set model.freeze to full, "
                "or start another strategy from it with train.head_start"
            )
        later = {level for s in self.train.stages for level in (s.freeze, s.second_freeze)}
        only_head = levels | later <= {"full", None}
        if self.model.features != LAST_ONLY and not only_head:
            raise ValueError(
                "the features layers and lesion come from a frozen backbone. Set model.freeze to "
                "full in every stage, or model.features to last"
            )
        if (
            self.train.strategy == "borrow"
            and self.train.borrow.by_site
            and self.privacy.secure_aggregation
        ):
            raise ValueError(
                "train.borrow.by_site shows each site's head to all the others, which secure "
                "aggregation is there to prevent. Leave one out"
            )
        if self.train.strategy == "median" and self.privacy.secure_aggregation:
            raise ValueError(
                "a median is taken over each site's own update, and secure aggregation gives only "
                "their sum. Leave one out"
            )
        if self.train.quantized_bits and self.privacy.secure_aggregation:
            raise ValueError(
                "secure aggregation masks every number in 64 bits, so train.update_bits would add "
                "noise and save nothing. Leave one out"
            )
        if self.privacy.dp:
            self.privacy.dp.refuse_unaccounted(self.train)
            self._require_private_forms()
            self._default_for_dp(only_head)
        return self

    def _fit_the_target(self) -> None:
        target, train = self.data.target, self.train
        if (metric := self.evaluate.metric or DEFAULT_METRICS[target.kind]) != "auc":
            self._default_training(select_metric=DICE_OF_ALL if metric == "dice" else metric)
            self._default("ablation", metric=metric)
        if self.model.inputs == "covariates" and not self.data.covariates:
            raise ValueError("model.inputs is covariates, and there are none. Set data.covariates")
        needs_classes = {
            "evaluate.unit=patient. For one answer for each patient, set data.case=patient": (
                self.evaluate.unit == "patient"
            ),
            "a warm-up. Leave evaluate.calibration.warm_up out": (
                self.evaluate.calibration.warm_up != "never"
            ),
        }
        needs_one_class = {
            "class weights. Leave train.class_weights out": train.class_weights != "none",
            "leave_sites_out. Leave it out": train.closed_form.leave_sites_out,
        }
        lacking = needs_classes | ({} if target.is_exclusive else needs_one_class)
        for what in filter(lacking.get, lacking) if target.kind != "classes" else ():
            raise ValueError(f"a target of the kind {target.kind} cannot have {what}")

    def _fit_given_features(self) -> None:
        untouched = {"size": VECTOR_SIDE, "fit": "resize", "intensity": Image().intensity}
        fixed: dict[str, dict[str, Any]] = {
            "data": {"duplicates": "exact"},
            "data.image": untouched,
            "data.augment": {"recipe": "none"},
            "model": {"features": LAST_ONLY, "freeze": "full", "second": None},
        }
        fixed["model"] |= {"weights": "pretrained", "normalize": "backbone"}
        for path, values in fixed.items():
            self._default(path, **values)
            section = reduce(getattr, path.split("."), self)
            for key in (key for key, value in values.items() if getattr(section, key) != value):
                raise ValueError(f"{path}.{key} is for images, not given features. Leave it out")
        if self.segments:
            raise ValueError("masks need the images, and not their features. Name a backbone")

    def _require_private_forms(self) -> None:
        train, kind = self.train, self.data.target.kind
        if self.model.pooling == "best":
            raise ValueError(
                "model.pooling=best chooses by exact errors, which privacy.dp does not cover. Set "
                "it to mean or max"
            )
        has_a_form = self.data.target.is_exclusive or train.method or train.solves_at_sites
        if train.solves_a_head and not has_a_form:
            raise ValueError(
                f"under privacy.dp, closed_form needs classes or grades, and not {kind}. Leave "
                "train.strategy out, which gives DP-SGD"
            )

    def _describes_rounds(self) -> bool:
        """Return whether a key is set that only training in rounds has a use for."""
        levels = {self.model.freeze, self.model.second and self.model.second.freeze}
        named = self.train.model_fields_set & {*ITERATIVE, "start_from"}
        return bool(named or levels - {"full", None})

    def _default_for_dp(self, only_head: bool) -> None:
        rate = {"lr": HEAD_LR_UNDER_DP[self.train.optimizer]} if only_head else {}
        own = DECODER_DEFAULTS_UNDER_DP if self.segments else rate
        self._default_training(**TRAIN_DEFAULTS_UNDER_DP | own)

    def _default_training(self, **defaults: Any) -> None:
        self._default("train", **defaults)

    def _default(self, path: str, **defaults: Any) -> None:
        """Give keys of a section other defaults.

        They stay unset, so that other params that are made from these get their own defaults.
        """
        *parents, name = path.split(".")
        section = getattr(owner := reduce(getattr, parents, self), name)
        unset = {k: value for k, value in defaults.items() if k not in section.model_fields_set}
        changed = section.model_construct(set(section.model_fields_set), **vars(section) | unset)
        object.__setattr__(owner, name, changed)
