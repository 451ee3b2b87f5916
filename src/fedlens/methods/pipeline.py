"""From params to the steps that fit a model, and so to all that the sites can be asked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedlens.errors import FederationError, ParamsError
from fedlens.federation.channel import Describe
from fedlens.federation.statistic import Cost, Reads, Reply, Size, Statistic
from fedlens.methods.base import Method, Start, Step, Validate
from fedlens.methods.borrow import Borrow
from fedlens.methods.closed_form import ClosedForm
from fedlens.methods.features import ClassBalance, PrivateCentring, Standardization
from fedlens.methods.gradient.rounds import Gradient
from fedlens.methods.gradient.updates import FineTune, never_updated
from fedlens.methods.lesion.steps import LesionHeadAlone, lesion_step
from fedlens.methods.mean_head import MeanHead
from fedlens.methods.noisy_head import NoisyClosedForm
from fedlens.methods.pooling import BestPooling
from fedlens.methods.private_borrow import PrivateBorrow
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import centres_features, uses_rings
from fedlens.plugins import find_class


@dataclass(frozen=True)
class Pipeline:
    params: Params
    preparation: list[Step]
    """The sums that come before any training."""
    method: Method

    @classmethod
    def of(cls, params: Params) -> "Pipeline":
        return cls(params, list(_preparation(params)), _method(params))

    @property
    def statistics(self) -> list[type[Statistic]]:
        """All that the sites may be asked while the model is fitted."""
        steps = (*self.preparation, self.method)
        asked = (one for step in steps for one in step.statistics)
        named: list[type[Statistic]] = [Describe, Resume, *asked, Validate, FineTune]
        return [one for one in dict.fromkeys(named) if one.is_needed(self.params)]

    def start(self, engine: Engine) -> Start:
        """Work out what travels, and let the method refuse the model."""
        params, network = self.params, engine.network
        engine.load({}, engine.least_frozen_stage)
        notes, personal = self.method.check(network), self.method.kept_at_site(network)
        unsent = personal | never_updated(params, network)
        widest = engine.untrained[engine.least_frozen_stage]
        has_own_layers = bool(personal & widest.arrays.keys())
        return Start(
            {levels: arrays.without(unsent) for levels, arrays in engine.untrained.items()},
            network.frozen_columns(next(iter(engine.untrained)), uses_rings(params)),
            network.feature_kinds,
            network.lesion_channels,
            engine.frozen_digest,
            has_own_layers or self.method.personalizes or params.train.fine_tunes,
            not (self.method.trains_alone or personal & widest.parameters.keys()),
            notes,
            network.inputs.width,
        )


def _preparation(params: Params) -> Iterator[Step]:
    train, is_private = params.train, params.privacy.dp is not None
    if "lesion" in params.model.features and not train.keeps_the_head:
        yield lesion_step(params)
    if params.model.pooling == "best" and not train.keeps_the_head:
        yield BestPooling(params)
    if centres_features(params):
        yield PrivateCentring(params) if is_private else Standardization(params)
    if train.class_weights == "balanced":
        yield ClassBalance(params)


def _method(params: Params) -> Method:
    train = params.train
    if not train.in_rounds:
        return _solver(params)
    return Gradient(params, _solver(params) if train.solves_a_head else None)


def _solver(params: Params) -> Method:
    train = params.train
    if params.segments:
        return LesionHeadAlone(params)
    if train.method:
        return _own_method(train.method, params)
    if params.privacy.dp:
        return PrivateBorrow(params) if train.solves_at_sites else NoisyClosedForm(params)
    if train.solves_at_sites:
        return Borrow(params)
    return MeanHead(params) if train.averages_heads else ClosedForm(params)


def _own_method(name: str, params: Params) -> Method:
    method = find_class(name, Method)(params)
    method.options  # noqa: B018 (it refuses wrong ones before any work)
    for one in method.statistics:
        if params.privacy.dp and one.cost is Cost.REFUSED and not one.is_built_in():
            raise ParamsError(
                f"{name} asks for {one.__name__}, which would leave with no noise. Give that "
                "statistic a method `private`, or turn privacy.dp off."
            )
    return method


class Resume(Statistic):
    """Going on from nothing would give another model, or too small an epsilon."""

    name = "resume"
    reads, size, cost, summed = Reads.NOTHING, Size.FEW, Cost.FREE, False
    reveals = "Whether it still has its ledger and what it kept from earlier rounds"

    trained: dict[str, list[int]]
    remembered: dict[str, list[tuple[int, int]]]
    """By site: each round that it must have kept, and the last that may stand in for it."""

    def compute(self, site: Any) -> Reply:
        needed = self.remembered.get(site.name, ())
        if site.is_private and set(self.trained.get(site.name, ())) - site.paid_rounds:
            lost = "entries of its privacy ledger"
        elif missing := [number for number, up_to in needed if not site.memory.has(number, up_to)]:
            lost = f"what it kept from round {missing[0]}"
        else:
            return Reply()
        raise FederationError(
            f"Site '{site.name}' has lost {lost}, so the run cannot go on. Restore its folder from "
            "a copy, or delete the run's folder under runs/unfinished to begin anew. Any epsilon "
            "that it spent stays spent."
        )
