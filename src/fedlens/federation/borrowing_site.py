"""A site that solves for its own head, which never leaves it."""

import json

import numpy as np
import pandas as pd
import torch

from fedlens.federation.client import OWN_LEFT_OUT, SHARED_LEFT_OUT, Site
from fedlens.models.checkpoint import FEATURE_MEAN, FEATURE_SCALE, OUTLINE_CUT, Arrays, under
from fedlens.strategies.borrow import HEADS, SENDERS, SHARED_SCALE, shared_head, subsets_to_send
from fedlens.strategies.closed_form import UNTUNED_SCALE, head_arrays, head_inputs
from fedlens.strategies.lesion import MASKS, outline_cut, solve_lesion_heads
from fedlens.strategies.own_head import SENT_PENALTIES, TrainingSet
from fedlens.strategies.protocol import EXTRA, REMEMBERS, Handlers, Reply, Report
from fedlens.strategies.standardize import lesion_heads_in

_OWN_LESION_HEAD, _SENT = "lesion-head", "heads"
# The shared lesion head counts as this many of the site's own masks. From unlike images, more
# would cost it its lesions.
_SHARED_AS_MASKS = 10


class BorrowingSite(Site):
    def handlers(self, more: Handlers | None = None) -> Handlers:
        own = {
            "own_heads": self.own_heads,
            "agreeing_heads": self.agreeing_heads,
            "borrow": self.borrow,
        }
        return {**super().handlers(more), **own}

    def lesion_products(self, arrays: Arrays, config: Report) -> Reply:
        reply = super().lesion_products(arrays, config)
        heads = solve_lesion_heads(reply.arrays)
        self._memory.keep_named(
            _OWN_LESION_HEAD, heads | {MASKS: reply.arrays[MASKS] * bool(heads)}
        )
        return reply

    def lesion_heads(self, arrays: Arrays, config: Report) -> Reply:
        self.lesion_products(arrays, config)  # The head that it keeps has no noise.
        return super().lesion_heads(arrays, config)

    def own_heads(self, arrays: Arrays, config: Report) -> Reply:
        data, sends = self._own_set(arrays, self._split("train")), self._sends
        subsets = subsets_to_send(self._engine.network.feature_kinds)
        shape = (len(subsets) * len(SENT_PENALTIES), len(data.mean) + 1, len(self._classes))
        heads = data.heads_to_send(subsets) if sends else np.zeros(shape)
        self._memory.keep_named(_SENT, {HEADS: heads, "agreement": np.array(1.0)})
        return self._finite({HEADS: heads}, {"sends": int(sends)})

    def agreeing_heads(self, arrays: Arrays, config: Report) -> Reply:
        heads = self._memory.recall_named(_SENT)[HEADS]
        is_in_total = self.name in json.loads(str(config[SENDERS]))
        total = under(EXTRA, arrays)[HEADS]
        others = (total - heads if is_in_total else total) / len(self._other_senders(config))
        agreement = self._own_set(arrays, self._split("train")).agreement(others)
        self._memory.keep_named(_SENT, {HEADS: heads, "agreement": np.array(agreement)})
        return self._finite({HEADS: agreement * heads}, {"agreement": agreement})

    def borrow(self, arrays: Arrays, config: Report) -> Reply:
        # This head stays here, so a rare class has its part in it.
        data = self._own_set(arrays, rows := self._rows[self._rows["split"] == "train"])
        options = self._params.train.borrow
        sources = self._sources(under(EXTRA, arrays), config) if any(options.amounts) else {}
        none = np.zeros((0, len(data.mean) + 1, len(self._classes)))
        if data.can_judge:
            borrowed = np.concatenate([none, *sources.values()])
            head, amounts, share, left_out = data.blend(
                borrowed, options.amounts, options.penalties
            )
            self._keep_left_out(OWN_LEFT_OUT, rows, left_out)
            names = np.repeat(list(sources), len(borrowed) // max(len(sources), 1))
            report = {f"borrowed_from/{n}": float(amounts[names == n].sum()) for n in sources if n}
        else:
            head = UNTUNED_SCALE * (shared_head(sources[""]) if sources else data.constant_head)
            share, report = float(bool(sources)), {}
        # On standardised features, so that fine-tuning can go on from it.
        standardized = np.vstack(
            [head[:-1] * data.scale[:, None], head[-1] + data.mean @ head[:-1]]
        )
        scaling = {FEATURE_MEAN: data.mean, FEATURE_SCALE: data.scale}
        own = head_arrays(standardized) | {k: a.astype(np.float32) for k, a in scaling.items()}
        if lesion_head := self._lesion_head(arrays):
            self._load(lesion_head, 1, {})
            lesion_head |= outline_cut(self._masked.healthy_peaks())
        self._keep_own_layers(own | lesion_head, int(config["round"]))
        if SHARED_SCALE in under(EXTRA, arrays) and len(self._train):
            logits = self._shared_logits_when_left_out(arrays, config)
            self._keep_left_out(SHARED_LEFT_OUT, self._split("train"), logits)
        return Reply(report={"borrowed": float(share), **report, REMEMBERS: 1})

    def parts(self, task: str, config: Report) -> list[bool]:
        adds = self._sends or task not in ("own_heads", "agreeing_heads")
        return [part and adds for part in super().parts(task, config)]

    @property
    def _sends(self) -> bool:
        return self._has_a_head and self._params.train.federates

    def _other_senders(self, config: Report) -> list[str]:
        return [name for name in json.loads(str(config[SENDERS])) if name != self.name]

    def _sources(self, received: Arrays, config: Report) -> Arrays:
        """The others' mean heads under an empty name and, with `by_site`, each site's own."""
        senders, others = json.loads(str(config[SENDERS])), self._other_senders(config)
        if not others:
            return {}
        total = received[HEADS]
        if self.name in senders:
            sent = self._memory.recall_named(_SENT)
            total = total - sent["agreement"] * sent[HEADS]
        each = dict(zip(senders, received.get("by_site", ()), strict=False))
        return {"": total / len(others)} | {name: each[name] for name in others if name in each}

    def _shared_logits_when_left_out(self, arrays: Arrays, config: Report) -> np.ndarray:
        """Score the training images with the shared head, less what each group added to it."""
        received, senders = under(EXTRA, arrays), json.loads(str(config[SENDERS]))
        self._load(arrays, 1, {})
        features = torch.cat(list(self._engine.features(self._train.images))).cpu().numpy()
        outputs = head_inputs(features, arrays) @ shared_head(received[HEADS])
        if self.name in senders:
            sent, data = (
                self._memory.recall_named(_SENT),
                self._own_set(arrays, self._split("train")),
            )
            used = subsets_to_send(self._engine.network.feature_kinds)[-1]
            left_out = data.left_out_outputs(used, SENT_PENALTIES[-1])
            outputs += sent["agreement"] * (left_out - data.outputs(shared_head(sent[HEADS])))
        return outputs * received[SHARED_SCALE] / len(senders)

    def _lesion_head(self, arrays: Arrays) -> Arrays:
        """Its own, drawn towards the shared one as far as its own masks are few."""
        own = self._memory.recall_named(_OWN_LESION_HEAD)
        masks = float(own.get(MASKS, 0))
        trust = (
            _SHARED_AS_MASKS / (masks + _SHARED_AS_MASKS) * any(self._params.train.borrow.amounts)
        )
        shared = lesion_heads_in(arrays)
        mine = {key: own.get(key, np.zeros_like(array)) for key, array in shared.items()}
        mine |= {key: shared[key] for key in shared.keys() & {OUTLINE_CUT}}
        return {k: np.asarray(mine[k] + np.float32(trust) * (shared[k] - mine[k])) for k in shared}

    def _own_set(self, arrays: Arrays, rows: pd.DataFrame) -> TrainingSet:
        return self._training_set(arrays, rows, self._lesion_head(arrays))
