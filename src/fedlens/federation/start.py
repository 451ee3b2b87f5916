"""What the coordinator knows of the model before the first round."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedlens.models.checkpoint import Checkpoint
from fedlens.params import Params
from fedlens.params.schedule import Levels
from fedlens.strategies import create_strategy, personal_keys, unsent_keys

if TYPE_CHECKING:
    from fedlens.models.engine import Engine


@dataclass(frozen=True)
class Start:
    untrained: dict[Levels, Checkpoint]
    """For each stage's cut, the arrays that travel."""
    frozen_columns: list[slice]
    """The features of each branch that is fully frozen at first."""
    frozen_digest: str
    personal: bool
    """Whether each site has layers or buffers of its own."""
    shared: bool
    """Whether training ends with a model that serves any site."""
    notes: list[str]

    @classmethod
    def of(cls, params: Params, engine: "Engine") -> "Start":
        """It also lets the strategy refuse the model."""
        network, strategy = engine.network, create_strategy(params.train)
        engine.load({}, engine.widest_cut)
        strategy.check(params, network)
        personal = personal_keys(strategy, params.train, network)
        widest = engine.untrained[engine.widest_cut]
        unsent = unsent_keys(strategy, params, network)
        return cls(
            {levels: arrays.without(unsent) for levels, arrays in engine.untrained.items()},
            network.frozen_columns(next(iter(engine.untrained))),
            engine.frozen_digest,
            bool(personal & widest.arrays.keys()),
            not (strategy.trains_alone or personal & widest.parameters.keys()),
            strategy.notes,
        )
