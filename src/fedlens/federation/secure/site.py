"""A site's side of a secure sum. Each phase is answered once, in order, or not at all.

A part of a sum with one contributor hides nothing. So each site tells its peers which parts it adds
to, under a seal that the coordinator cannot open, and all judge alike.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from cryptography.exceptions import InvalidTag

from fedlens.errors import FederationError
from fedlens.federation.secure import primitives, ring
from fedlens.federation.statistic import IN_SECURE_SUM, STATISTICS, Handlers, Reads, Reply, Report
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.params.privacy import SecureAggregation
from fedlens.storage.files import read_entry, write_document, writing

_ROSTERS, _VERSION = "rosters.json", 1


class Claim(NamedTuple):
    """Its flags are 0 or 1, so that the sealed text's length tells nothing."""

    task: str
    parts: list[int]
    same_participants: int
    """Whether these are the sites of its first such sum. Two rosters would differ by a site."""
    real: int
    requires_secagg: int


@dataclass(frozen=True)
class Participants:
    claims: dict[str, Claim]

    @classmethod
    def of(cls, opened: Mapping[str, Mapping[str, Any]]) -> "Participants":
        return cls({peer: Claim(*content["claim"]) for peer, content in opened.items()})

    @property
    def contributors(self) -> np.ndarray:
        """The number of contributors to each part."""
        return np.sum([claim.parts for claim in self.claims.values()], axis=0)

    @property
    def has_single_contributor(self) -> bool:
        return bool((self.contributors == 1).any())

    @property
    def hides_everyone(self) -> bool:
        return not self.has_single_contributor and all(
            c.same_participants for c in self.claims.values()
        )

    def may_open(self, survivors: Collection[str]) -> bool:
        """Return whether the sum may be opened. Every site checks this, for all."""
        left, claims = Participants({n: self.claims[n] for n in survivors}), self.claims.values()
        if not any(_is_of_held_out(claim.task) for claim in claims):
            return left == self or not any(claim.requires_secagg for claim in claims)
        was_fine = self.hides_everyone and any(claim.real for claim in claims)
        return not (was_fine and left.has_single_contributor)


@dataclass(frozen=True)
class Contributor:
    folder: Path
    parts: Callable[[str, Report], list[bool]] = lambda *_: [True]
    real: bool = False
    requires_secagg: bool = False
    """Whether its policy requires secure aggregation."""

    def claim(self, task: str, config: Report, roster: Collection[str]) -> Claim:
        split = str(config.get("split", "val")) if _is_of_held_out(task) else "train"
        usual = not self.real or len(roster) < 2 or self._first(split, roster) == sorted(roster)
        parts = [*map(int, self.parts(task, config))]
        return Claim(task, parts, int(usual), int(self.real), int(self.requires_secagg))

    def objection(
        self, task: str, config: Report, me: str, participants: Participants
    ) -> str | None:
        """Return why it sends nothing. Of held-out images it sends what it would send alone."""
        own = participants.claims[me]
        is_agreed = all(claim.task == task for claim in participants.claims.values())
        if not is_agreed or own.parts != self.parts(task, config):
            return f"'{task}' is not the sum that was announced"
        if _is_of_held_out(task) or not self.requires_secagg:
            return None
        if (participants.contributors[np.flatnonzero(own.parts)] == 1).any():
            return f"no other site has its classes or masks, so '{task}' would show its own part"
        if self._first("train", participants.claims) != sorted(participants.claims):
            return "its policy wants the same sites in every sum of a run"
        return None

    def _first(self, split: str, roster: Collection[str]) -> list[str]:
        file = self.folder / _ROSTERS
        known = read_entry(file, _VERSION, "rosters", dict) if file.exists() else {}
        if split not in known:
            with writing(self.folder):
                write_document(file, _VERSION, {"rosters": known | {split: sorted(roster)}})
        return known.get(split, sorted(roster))


def _is_of_held_out(task: str) -> bool:
    return task in STATISTICS and STATISTICS[task].reads is Reads.HELD_OUT


_BEGIN_ANEW = "Start a new sum, with the same params at the coordinator and every site"


class MaskingSite:
    """Stands in front of a site, so that none of its arrays leaves without masks."""

    def __init__(
        self,
        name: str,
        inner: Handlers,
        settings: SecureAggregation,
        secrets_file: Path,
        contributor: Contributor | None = None,
    ) -> None:
        self._name, self._inner, self._settings, self._file = name, inner, settings, secrets_file
        self._contributor = contributor or Contributor(secrets_file.parent)

    def handlers(self) -> Handlers:
        masked = {
            task: partial(self._masked, task) for task in self._inner if STATISTICS[task].summed
        }
        steps = {
            "offer_keys": self.offer_keys,
            "share_keys": self.share_keys,
            "unmask": self.unmask,
        }
        return {**self._inner, **masked, **steps}

    def offer_keys(self, arrays: Arrays, config: Report) -> Reply:
        """Draw new secrets, in place of those of any earlier attempt."""
        seeds = {purpose: primitives.new_seed() for purpose in ("seal", "pair", "self")}
        state = {"me": str(config["position"]), "sites": int(config["sites"]), "seeds": seeds}
        self._remember(state, config, "share_keys")
        return Reply(report={"keys": json.dumps(_public_keys(seeds))})

    def share_keys(self, arrays: Arrays, config: Report) -> Reply:
        """Return shares of the two mask seeds, sealed for each site on the roster."""
        state, roster = self._take(config, "share_keys"), json.loads(str(config["roster"]))
        me, seeds = state["me"], state["seeds"]
        if roster.get(me) != _public_keys(seeds) or len(roster) > state["sites"]:
            self._refuse("the list of keys is not that of this sum")
        needed = self._require_enough(state, len(roster))
        pairs, selves = (primitives.split(seeds[k], needed, len(roster)) for k in ("pair", "self"))
        claim = self._contributor.claim(str(config["task"]), config, roster)
        sealed_shares = {
            peer: primitives.seal(
                primitives.agree(seeds["seal"], keys["seal"], "seal"),
                json.dumps({"pair": pair, "self": self_share, "claim": claim}),
                f"{config['attempt']} {me} {peer}",
            )
            for (peer, keys), pair, self_share in zip(roster.items(), pairs, selves, strict=True)
        }
        self._remember(state | {"roster": roster}, config, "mask")
        return Reply(report={"sealed": json.dumps(sealed_shares)})

    def _masked(self, task: str, arrays: Arrays, config: Report) -> Reply:
        if "shares" not in config:
            self._refuse(f"'{task}' was asked of it alone, outside any sum")
        state, sealed_shares = self._take(config, "mask"), json.loads(str(config.pop("shares")))
        me, seeds, roster = state["me"], state["seeds"], state["roster"]
        self._require_enough(state, len(sealed_shares))
        if me not in sealed_shares or (
            len(sealed_shares) < 2 and STATISTICS[task].reads is not Reads.HELD_OUT
        ):
            self._refuse(f"no other site takes part in '{task}', so the sum would hide nothing")
        held = {
            peer: self._open(state, peer, sealed, f"{config['attempt']} {peer} {me}")
            for peer, sealed in sealed_shares.items()
        }
        participants = Participants.of(held)
        if reason := self._contributor.objection(task, config, me, participants):
            self._refuse(reason, "Bring the same sites with the same classes, or ease its policy")
        hidden = participants.hides_everyone and len(sealed_shares) == len(roster)
        reply = self._inner[task](arrays, config | {IN_SECURE_SUM: int(hidden)})
        bits = self._settings.fraction_bits
        parts = ring.with_rests(reply.arrays, bits) if config["high_precision"] else reply.arrays
        try:
            masked = ring.encode(parts, bits, len(sealed_shares))
        except FederationError as error:
            raise FederationError(f"At site '{self._name}', {error}") from None
        ring.add_mask(masked, bytes.fromhex(seeds["self"]))
        for peer in sealed_shares.keys() - {me}:
            key = primitives.agree(seeds["pair"], roster[peer]["pair"], "mask")
            ring.add_mask(masked, key, negative=int(peer) < int(me))
        self._remember({"me": me, "sites": state["sites"], "held": held}, config, "unmask")
        whole = json.dumps(ring.whole_keys(reply.arrays))
        return Reply(
            masked,
            reply.report | {"whole": whole, "lone": int(participants.has_single_contributor)},
        )

    def unmask(self, arrays: Arrays, config: Report) -> Reply:
        """Return a share of one seed of each peer. Both together would lay its update bare."""
        state, survivors = self._take(config, "unmask"), set(json.loads(str(config["survivors"])))
        if not {state["me"]} <= survivors <= state["held"].keys():
            self._refuse("the list of survivors is not that of this sum")
        self._require_enough(state, len(survivors))
        if not Participants.of(state["held"]).may_open(survivors):
            self._refuse("a site has dropped out, and the sum would now show another's own part")
        shares = {
            peer: held["self" if peer in survivors else "pair"]
            for peer, held in state["held"].items()
        }
        return Reply(report={"shares": json.dumps(shares)})

    def _open(self, state: dict[str, Any], peer: str, sealed: str, address: str) -> dict[str, Any]:
        try:
            key = primitives.agree(state["seeds"]["seal"], state["roster"][peer]["seal"], "seal")
            return json.loads(primitives.unseal(key, sealed, address))
        except (InvalidTag, KeyError, ValueError):
            self._refuse("a peer's shares were changed on the way")

    def _require_enough(self, state: dict[str, Any], present: int) -> int:
        needed = primitives.sites_needed(self._settings.threshold, state["sites"])
        if present < needed:
            self._refuse(f"{present} of {state['sites']} sites are left, and it takes {needed}")
        return needed

    def _remember(self, state: dict[str, Any], config: Report, next_phase: str) -> None:
        with writing(self._file.parent):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with open(self._file, "w", opener=partial(os.open, mode=0o600)) as file:
                json.dump(state | {"expected": [config["attempt"], next_phase]}, file)

    def _take(self, config: Report, phase: str) -> dict[str, Any]:
        """Read and delete the secrets, so that a site that dies in a phase cannot repeat it."""
        try:
            state = json.loads(self._file.read_text())
        except (FileNotFoundError, ValueError):
            state = {}
        if state.get("expected") != [config.get("attempt"), phase]:
            self._refuse(f"'{phase}' comes out of turn, or for a second time")
        self._file.unlink()
        return state

    def _refuse(self, reason: str, remedy: str = _BEGIN_ANEW) -> NoReturn:
        raise FederationError(
            f"Site '{self._name}' refuses, under secure aggregation: {reason}. {remedy}."
        )


def _public_keys(seeds: dict[str, str]) -> dict[str, str]:
    return {purpose: primitives.public_key(seeds[purpose]) for purpose in ("seal", "pair")}


def with_masking(name: str, handlers: Handlers, params: Params, site: Contributor) -> Handlers:
    """Put a site's handlers behind secure aggregation, if the params ask for it."""
    if not ((settings := params.privacy.secure_aggregation) and params.sums_securely):
        return handlers
    return MaskingSite(name, handlers, settings, site.folder / "secrets.json", site).handlers()
