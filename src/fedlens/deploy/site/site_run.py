"""One run at a site: its pinned images, and the code that trains on them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.names import same_name
from fedlens.deploy.site.folder import FORMAT_VERSION, INVENTORY, SiteFolder, SiteSettings
from fedlens.deploy.site.ledger import SiteLedger
from fedlens.deploy.site.survey import public_rows
from fedlens.errors import FederationError
from fedlens.experiments.private_scores import for_target
from fedlens.experiments.redaction import shareable_params
from fedlens.experiments.run import MANIFEST, MODEL
from fedlens.federation.site import Site, create_site
from fedlens.models.bundle import Bundle, Guarantee
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.messages import validated
from fedlens.params.privacy import SITE_EPSILON
from fedlens.privacy.held_out import HeldOutNoise
from fedlens.progress import log
from fedlens.storage.files import read_document, read_entry, staged, write_document, writing
from fedlens.storage.moves import Moves
from fedlens.targets.kinds import reportable, target_of
from fedlens.targets.target import Target

_TERMS = "terms.json"
_WITHOUT_DP = Guarantee(SITE_EPSILON, 1e-5, "group", holds=True)
"""What sizes the noise on a histogram of scores, in a run without DP."""


@dataclass(frozen=True)
class SiteRun:
    home: SiteFolder
    settings: SiteSettings
    run_id: str
    params: Params
    classes: tuple[str, ...]
    positive: str | None

    @property
    def target(self) -> Target:
        data = self.params.data
        return target_of(data.target, self.classes, self.positive, data.encoding)

    @property
    def folder(self) -> Path:
        return self.home.run(self.run_id)

    def begin(self, read_data: Callable[[], Cohort]) -> None:
        """Store the images and params that the run begins with, which it then keeps."""
        terms = _terms(self.params, [self.classes, self.positive])
        if self.folder.exists():
            if self._stored_terms() != terms:
                raise FederationError("It knows this run with other params. Start a new run.")
            return
        manifest = (cohort := read_data()).manifest
        if self.target.is_exclusive:  # Another site may spell a class another way.
            spelling = {same_name(name): name for name in self.classes}
            labels = manifest["label"].map(lambda name: spelling.get(same_name(name), name))
            manifest = manifest.assign(label=labels)
        if not self.target.knows(public_rows(manifest, self.params)).all():
            raise FederationError("Its classes have changed since the survey. Run again.")
        with writing(self.folder), staged(self.folder) as scratch:
            write_document(scratch / _TERMS, FORMAT_VERSION, terms)
            write_document(scratch / INVENTORY, FORMAT_VERSION, {"inventory": cohort.inventory})
            manifest.to_parquet(scratch / MANIFEST)
        if foreign := int((~self.target.knows(manifest)).sum()):
            log.warning(f"{foreign:,} training image(s) of classes that the run lacks add nothing.")

    @property
    def inventory(self) -> str:
        """The list of the site's data when the run began. The first release did not note it."""
        file = self.folder / INVENTORY
        return read_entry(file, FORMAT_VERSION, "inventory", str) if file.exists() else self.run_id

    def _stored_terms(self) -> dict[str, Any]:
        """Return the stored terms, with the defaults of any settings that have come since."""
        stored = read_document(self.folder / _TERMS, FORMAT_VERSION)
        classes, stored["data"]["sites"] = stored.pop("classes"), self.params.data.sites
        return _terms(validated(Params, stored), classes)

    @cached_property
    def rows(self) -> pd.DataFrame:
        rows = reportable(self.manifest, self.target.kind, self.settings.policy.min_count, False)
        self.ledger.require_untrained(rows)
        return rows

    @cached_property
    def ledger(self) -> SiteLedger:
        unit = dp.unit if (dp := self.params.privacy.dp) else ""
        return SiteLedger(self.home.ledger, self.settings.policy, self.run_id, unit)

    @property
    def held_out_noise(self) -> HeldOutNoise:
        """The noise that hides its held-out patients: under DP, within the model's epsilon."""
        guarantee: Guarantee | None = _WITHOUT_DP
        if self.params.privacy.dp:
            guarantee = Bundle.open(self.folder / MODEL).privacy
        if guarantee is None:
            raise FederationError("Its model states no epsilon to size the noise by. Train again.")
        secret = str(self.params.seed)
        if guarantee.holds:  # Without DP it is the same in any run, so that a study repeats.
            secret = self.home.secret("held-out noise", self.run_id * bool(self.params.privacy.dp))
        return for_target(HeldOutNoise(guarantee, secret), self.target)

    @cached_property
    def manifest(self) -> pd.DataFrame:
        return Moves.of_project().table(pd.read_parquet(self.folder / MANIFEST))

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.params, len(self.classes))

    @cached_property
    def site(self) -> Site:
        common = (self.settings.name, self.rows, self.target, self.params, self.engine)
        return create_site(*common, self.folder, self.settings.policy.min_count, self.ledger)


def _terms(params: Params, classes: object) -> dict[str, Any]:
    tree = shareable_params(params)
    del tree["data"]["sites"]
    terms = {key: tree[key] for key in ("seed", "data", "model", "train", "privacy")}
    return json.loads(json.dumps(terms | {"classes": classes}))
