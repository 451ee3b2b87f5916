"""A site's own model, from its own images and the heads that it has borrowed. It stays there."""

from typing import NamedTuple

import numpy as np

from fedlens.federation.site import OWN_LAYERS, OWN_LEFT_OUT, Site, SiteMemory
from fedlens.federation.statistic import Report, require_finite
from fedlens.methods.closed_form import untuned_scale
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.methods.lesion.ridge import MASKS, outline_cut, solve_lesion_heads
from fedlens.methods.own_head import (
    TrainingSet,
)
from fedlens.models.checkpoint import (
    FEATURE_MEAN,
    FEATURE_SCALE,
    OUTLINE_CUT,
    Arrays,
    head_arrays,
    lesion_heads_in,
    prefixed,
    under,
)

_OWN_LESION_HEAD, _BORROWED = "lesion-head", "borrowed"
_HEADS, _TRUST = "heads", "trust"
# The shared lesion head counts as this many of the site's own masks. From unlike images, more
# would cost it its lesions.
_SHARED_AS_MASKS = 10


class Borrowed(NamedTuple):
    heads: Arrays
    """The others' mean heads under an empty name and, with `by_site`, each one's."""
    trust: np.ndarray | None = None
    """Of heads with much noise: from 0 to 1, for each class."""

    def keep(self, memory: SiteMemory) -> None:
        trust = {} if self.trust is None else {_TRUST: self.trust}
        memory.keep_named(_BORROWED, prefixed(_HEADS, self.heads) | trust)

    @classmethod
    def recall(cls, memory: SiteMemory) -> "Borrowed":
        kept = memory.recall_named(_BORROWED)
        return cls(under(_HEADS, kept), kept.get(_TRUST))


def solve_own_head(site: Site, model: Arrays, borrowed: Borrowed, round_number: int) -> Report:
    """Solve for a site's own model and keep it there, with what it has borrowed."""
    options, lesion_head = site.params.train.borrow, _own_lesion_head(site, model)
    borrowed.keep(site.memory)
    # This head stays here, so a rare class has its part in it.
    rows = site.rows[(site.rows["split"] == "train") & site.target.knows(site.rows)]
    data = TrainingSet.of(site, model | lesion_head, rows)
    sources = borrowed.heads if any(options.amounts) else {}
    if data.can_judge:
        none = np.zeros((0, len(data.mean) + 1, len(site.classes)))
        heads = np.concatenate([none, *sources.values()])
        if borrowed.trust is not None:
            heads = data.rescaled(heads, borrowed.trust)
        head, amounts, share, left_out = data.blend(heads, options.amounts, options.penalties)
        site.keep_left_out(OWN_LEFT_OUT, rows, left_out)
        names = np.repeat(list(sources), len(heads) // max(len(sources), 1))
        report = {f"borrowed_from/{n}": float(amounts[names == n].sum()) for n in sources if n}
    else:
        head = untuned_scale(site.target) * (
            shared_head(sources[""]) if sources else data.constant_head
        )
        share, report = float(bool(sources)), {}
    # On standardised features, so that fine-tuning can go on from it.
    standardized = np.vstack([head[:-1] * data.scale[:, None], head[-1] + data.mean @ head[:-1]])
    scaling = {FEATURE_MEAN: data.mean, FEATURE_SCALE: data.scale}
    layers = head_arrays(standardized) | {key: a.astype(np.float32) for key, a in scaling.items()}
    if lesion_head:
        peaks = MaskedImages.of(site, lesion_head).healthy_peaks()
        layers |= lesion_head | {OUTLINE_CUT: model[OUTLINE_CUT]} | outline_cut(peaks)
    kept = prefixed(OWN_LAYERS, require_finite(layers, site.name))
    site.memory.keep(kept, round_number, round_number)
    return {"borrowed": float(share), **report}


def _own_lesion_head(site: Site, model: Arrays) -> Arrays:
    """Return a site's own lesion head, drawn towards the shared one as far as its masks are few."""
    shared = {key: array for key, array in lesion_heads_in(model).items() if key != OUTLINE_CUT}
    local, borrows = solved_lesion_head(site), any(site.params.train.borrow.amounts)
    if not local:
        return {key: array * borrows for key, array in shared.items()}
    if site.is_private or not (shared and borrows):  # A private one has too much noise to help.
        return local
    pull = np.float32(_SHARED_AS_MASKS / (len(site.with_masks) + _SHARED_AS_MASKS))
    return {key: np.asarray(local[key] + pull * (shared[key] - local[key])) for key in shared}


def solved_lesion_head(site: Site) -> Arrays:
    """Return the lesion head of a site's own masks; none if those mark no lesion."""
    if not site.engine.network.lesion_channels:
        return {}
    if not (solved := site.memory.recall_named(_OWN_LESION_HEAD)):
        heads = solve_lesion_heads(MaskedImages.of(site, {}).products())
        site.memory.keep_named(_OWN_LESION_HEAD, solved := heads | {MASKS: np.array(len(heads))})
    return lesion_heads_in(solved)


def shared_head(heads: np.ndarray) -> np.ndarray:
    """Return the head that carries furthest, for a site that cannot judge for itself."""
    return heads[-1]
