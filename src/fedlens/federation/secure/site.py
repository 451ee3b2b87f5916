"""A site's side of a secure sum: none of its arrays leaves without masks."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from fedlens.errors import FederationError
from fedlens.federation.secure import keys, ring
from fedlens.federation.statistic import STATISTICS, Handlers, Reads, Reply, Report, digest_of
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.storage.files import read_entry, signature, write_document, writing

_VERSION = 1


@dataclass(frozen=True)
class MaskingSite:
    name: str
    key: keys.PrivateKey
    params: Params
    folder: Path
    peers: Collection[str] | None = None
    """The public keys of a real site's study. It adds to no sum with another."""
    insists: bool = False
    """Whether its policy requires secure aggregation."""

    def in_front_of(self, handlers: Handlers) -> Handlers:
        """Put a site's handlers behind secure aggregation, if the params ask for it."""
        if not self.params.sums_securely:
            return handlers
        summed = (task for task in handlers if STATISTICS[task].summed)
        return {**handlers, **{task: partial(self._masked, handlers, task) for task in summed}}

    def _masked(self, handlers: Handlers, task: str, arrays: Arrays, config: Report) -> Reply:
        assert self.params.privacy.secure_aggregation
        roster, me = self._roster(task, config), keys.public_text(self.key)
        reply = handlers[task](arrays, config)
        bits = self.params.privacy.secure_aggregation.fraction_bits
        parts = ring.with_rests(reply.arrays, bits) if config["high_precision"] else reply.arrays
        try:
            masked = ring.encode(parts, bits, len(roster))
        except FederationError as error:
            raise FederationError(f"At site '{self.name}', {error}") from None
        purpose = signature(config.get("run"), config["nonce"], roster)
        self._use_once(purpose, masked)
        for peer in (peer for peer in roster if peer != me):
            ring.add_mask(masked, keys.mask_key(self.key, peer, purpose), negative=peer < me)
        return Reply(masked, reply.report | {"whole": json.dumps(ring.whole_keys(reply.arrays))})

    def _roster(self, task: str, config: Report) -> list[str]:
        """Return the keys of the sum's sites, if it hides this one as far as it must."""
        if "roster" not in config:
            self._refuse(f"'{task}' was asked of it alone, outside any sum")
        roster: list[str] = json.loads(str(config["roster"]))
        known = set(roster).intersection(roster if self.peers is None else self.peers)
        if keys.public_text(self.key) not in roster or len(known) != len(roster):
            self._refuse("the list of keys is not that of this study")
        if STATISTICS[task].reads is Reads.HELD_OUT:  # It sends of those what it would send alone.
            return roster
        if len(roster) < 2:
            self._refuse(f"no other site takes part in '{task}', so the sum would hide nothing")
        # Two totals without noise would differ by the part of one site.
        is_fixed = self.insists and not self.params.privacy.dp
        if is_fixed and self._first("roster", signature(roster)) != signature(roster):
            self._refuse("its policy wants the same sites in every sum of a run without DP")
        return roster

    def _use_once(self, purpose: str, encoded: Arrays) -> None:
        """Refuse to put the same masks on other numbers, since the difference would lie bare."""
        if self.peers is not None and self._first(purpose, own := digest_of(encoded)) != own:
            self._refuse("it has put these masks on other numbers before")

    def _first(self, name: str, value: str) -> str:
        """Return the value that was first given under this name in the run."""
        if not (file := self.folder / "masks" / f"{name}.json").exists():
            with writing(self.folder):
                write_document(file, _VERSION, {"value": value})
        return read_entry(file, _VERSION, "value", str)

    def _refuse(self, reason: str) -> NoReturn:
        raise FederationError(
            f"Site '{self.name}' refuses, under secure aggregation: {reason}. Run the study "
            "again, with all of its sites."
        )
