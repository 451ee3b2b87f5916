"""A site as its params ask for it: plain, private, and behind secure aggregation or not."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fedlens.federation.averaging_site import AveragingSite
from fedlens.federation.borrowing_site import BorrowingSite
from fedlens.federation.client import Site
from fedlens.federation.memory import SiteMemory
from fedlens.federation.secure.contributors import Contributor
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.strategies import sums_securely
from fedlens.strategies.protocol import Handlers

if TYPE_CHECKING:
    from fedlens.privacy.ledger import Ledger


def create_site(
    name: str,
    rows: pd.DataFrame,
    classes: Sequence[str],
    params: Params,
    engine: Engine,
    folder: Path,
    min_count: int | None = None,
    ledger: "Ledger | None" = None,
) -> Site:
    """A real site has a minimum count, and one ledger for all runs."""
    parts = (name, rows, classes, params, engine, SiteMemory(folder), min_count)
    if params.privacy.dp is None:
        if params.train.solves_at_sites:
            return BorrowingSite(*parts)
        return (AveragingSite if params.train.averages_heads else Site)(*parts)
    # Opacus takes a second or two to import.
    from fedlens.federation.private_site import PrivateSite
    from fedlens.privacy.ledger import Ledger

    return PrivateSite(params.privacy.dp, ledger or Ledger(folder / "ledger"), *parts)


def with_masking(name: str, handlers: Handlers, params: Params, own: Contributor) -> Handlers:
    """As they are, or behind secure aggregation if the params ask for it."""
    if not ((settings := params.privacy.secure_aggregation) and sums_securely(params)):
        return handlers
    from fedlens.federation.secure.site import MaskingSite

    return MaskingSite(name, handlers, settings, own.folder / "secrets.json", own).handlers()
