"""What the coordinator knows of the model before the first round."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal

from fedlens.models.checkpoint import Checkpoint
from fedlens.params import Params
from fedlens.params.schedule import Levels
from fedlens.strategies import create_strategy, personal_keys

if TYPE_CHECKING:
    from fedlens.models.engine import Engine


@dataclass(frozen=True)
class Start:
    untrained: dict[Levels, Checkpoint]
    """For each stage's cut, the arrays that travel."""
    frozen_columns: list[slice]
    """The features of each branch that is fully frozen at first."""
    frozen_digest: str
    personal: Literal["layers", "buffers"] | None
    """What each site trains for itself."""
    notes: list[str]

    @classmethod
    def of(cls, params: Params, engine: "Engine") -> "Start":
        """It also lets the strategy refuse the model."""
        network, strategy = engine.network, create_strategy(params.train)
        engine.load({}, engine.widest_cut)
        strategy.check(params, network)
        personal = personal_keys(params.train, network)
        widest = engine.untrained[engine.widest_cut]
        own_buffers: Literal["buffers"] | None = (
            "buffers" if personal & widest.buffers.keys() else None
        )
        edges = pairwise([0, *accumulate(branch.width for branch in network.branches)])
        first = next(iter(engine.untrained))
        return cls(
            {levels: arrays.without(personal) for levels, arrays in engine.untrained.items()},
            [slice(*edge) for edge, level in zip(edges, first, strict=True) if level == "full"],
            engine.frozen_digest,
            "layers" if personal & widest.parameters.keys() else own_buffers,
            strategy.notes,
        )
