"""Which topics of the TRIPOD+AI and CLAIM reporting guidelines a report speaks to."""

from collections.abc import Container

import pandas as pd

from fedlens.display.page import Section
from fedlens.display.table import Table

_BOTH, _TRIPOD, _CLAIM = "both", "TRIPOD+AI", "CLAIM"
# The topic; whose it is; the item that covers it, if any can; and what is still to be written.
_TOPICS = (
    ("Title, abstract, background and aims", _BOTH, None, "All"),
    ("Intended use and users", _BOTH, None, "All"),
    ("Data sources, setting and dates", _BOTH, "flow", "Setting, dates and design"),
    (
        "Eligibility, and the flow of cases",
        _BOTH,
        "flow",
        "Criteria, and exclusions before fedlens",
    ),
    ("Acquisition protocol and de-identification", _CLAIM, None, "All"),
    ("Outcome or reference standard, and its annotators", _BOTH, None, "All"),
    ("Characteristics of the patients", _BOTH, "characteristics", "What the label sheet lacks"),
    ("Preprocessing", _BOTH, "methods", ""),
    ("Missing data", _BOTH, "flow", "Why files or labels are missing"),
    ("Sample size", _BOTH, "precision", "How it was decided"),
    ("Partitions, and the level at which they are disjoint", _BOTH, "audit", ""),
    ("Class imbalance", _TRIPOD, "label-skew", ""),
    (
        "Model, initialisation, software and training",
        _BOTH,
        "methods",
        "Where the weights came from",
    ),
    ("Choice of the final model", _BOTH, "methods", "Any tuning before this"),
    ("Performance with its uncertainty", _BOTH, "pooled", ""),
    ("Differences between sites", _TRIPOD, "by-site", ""),
    ("Fairness and subgroups", _TRIPOD, "by-subgroup", "What the differences mean"),
    ("Calibration", _TRIPOD, "calibration", ""),
    ("Clinical usefulness", _TRIPOD, "decision-curve", "The thresholds that matter"),
    ("Thresholds", _TRIPOD, "thresholds", "Their clinical reason"),
    ("External testing", _BOTH, "external-roc-and-confusion", "How that set differs"),
    ("Explainability, and how it was checked", _CLAIM, "faithfulness", ""),
    ("Analysis of failures", _CLAIM, "gallery-1", "A clinical reading of the errors"),
    ("Limitations", _BOTH, "limits", "Those of the data and the design"),
    ("Implications for practice", _BOTH, None, "All"),
    ("Ethics approval and consent", _BOTH, None, "All"),
    ("Patient and public involvement", _TRIPOD, None, "All"),
    ("Funding, conflicts, protocol and registration", _BOTH, None, "All"),
    ("Availability of data, code and model", _BOTH, None, "All"),
)


def checklists(items: Container[str]) -> Section:
    """`items` are the names of all that the report holds."""
    rows = [
        (topic, whose, "partly" if rest else "covered", rest)
        if item in items
        else (topic, whose, "no", "All")
        for topic, whose, item, rest in _TOPICS
    ]
    table = Table(
        "Topics of TRIPOD+AI and CLAIM",
        pd.DataFrame(rows, columns=["topic", "guideline", "in this report", "left to the authors"]),
        (
            "These are topics in our words, and not the numbered items. Fill in the official "
            "checklists.",
        ),
        most_rows=None,
    )
    return Section("Reporting guidelines", {"checklists": table})
