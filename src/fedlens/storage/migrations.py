"""What earlier releases stored, as this one would have written it. Each applies on reading."""

from typing import Any

from fedlens import __version__
from fedlens.params.model import NOT_FILES

Document = dict[str, Any]


def run_summary(content: Document) -> Document:
    """Complete a `run.json`. Runs of 0.1.0 have no name and no time."""
    flags = dict.fromkeys(("auxiliary", "secure", "deployed"), False)
    model = content["params"]["model"]
    files = {one["weights"] for one in (model, model.get("second")) if one} - {None, *NOT_FILES}
    if files and "weights_prefix" not in model and model.get("normalize") == "backbone":
        model["normalize"] = "published"  # Before 0.3.0, a file of weights got those unasked.
    return flags | {"name": "", "finished": "", "dp_defaults": [], "auto": None} | content


def bundle_description(content: Document) -> Document:
    """Complete a `model.json` of an earlier version."""
    content = {
        "cropped": False,
        "shared": not content["clients"],
        "features": ["last"],
        "lesion_contrast": False,
        "frozen": [],
        "has_cases": False,
        "block_search": 1,
        "licences": [None] * len(content["backbones"]),
        **{key: {} for key in ("target", "encoding", "inputs")},
        **dict.fromkeys(("owner", "privacy", "window", "backbone_options", "case")),
        **content,
    }
    options = content["backbone_options"] or [{}] * len(content["backbones"])
    return content | {"backbone_options": options}


def calibration_entry(entry: Document) -> Document:
    """Give an entry its `rule`. Before version 3, temperature and threshold stood in the entry."""
    return {"rule": entry} | entry


def checkpoint_facts(facts: Document, remembers_from: int | None) -> Document:
    """Complete a checkpoint, and note there if another version wrote it.

    Those of 0.1.0 do not say from which round each site has kept something, so that is given.
    """
    keys = (key for row in facts["history"] for key in row if key.startswith("site/"))
    sites = {key[5:].rpartition("/train/")[0] for key in keys} - {""}
    assumed = dict.fromkeys(sorted(sites), remembers_from) if remembers_from else {}
    facts = {"fedlens": "0.1.0", "notes": [], "remembers_from": assumed} | facts
    facts["teams"] = [{"spent_after": {}} | team for team in facts["teams"]]
    if facts["fedlens"] != __version__:
        facts["notes"].append(
            f"fedlens {facts['fedlens']} trained this run up to round "
            f"{facts['history'][-1]['round']}, and {__version__} went on from its checkpoint."
        )
    return facts
