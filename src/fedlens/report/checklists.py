"""TRIPOD+AI (Collins et al. 2024) and CLAIM (Tejani et al. 2024), item by item, in our words."""

from collections.abc import Sequence

import pandas as pd

from fedlens.display.sections import Section
from fedlens.display.table import Table

# Each line: the item's number | its topic | the report's items that answer it | what is left.
_TRIPOD = """
1 | A title that names the population and the outcome
2 | The abstract
3a | The clinical background
3b | The intended patients, purpose and users
3c | Known inequalities in health
4 | The objectives
5a | Where the data came from | sources flow | The design, and whom the data represent
5b | The dates of collection
6a | The setting and its centres | sources flow | The kind of care, and the places
6b | Who was eligible
6c | Treatments
7 | Preparation and checks of the data | methods-images audit
8a | The outcome | methods-data | How and when it was assessed
8b | Who assessed the outcome
8c | Blinding for the outcome
9a | How the predictors were chosen
9b | The predictors | methods-images methods-model | How and when they were taken
9c | Who assessed the predictors
10 | The size of the study | precision sample-size | How it was decided
11 | Missing data | flow | Why files or labels are missing
12a | How the data were divided | methods-data splits
12b | How predictors were scaled | methods-images methods-training
12c | The model, and how it was built | methods-model methods-training | Any earlier search
12d | How differences between sites were handled | methods-statistics methods-comparison
12e | The measures of performance | methods-statistics | Why these
12f | Methods of updating the model
12g | How predictions were computed | methods-decisions
13 | Class imbalance | label-skew methods-training
14 | Steps towards fairness | gaps | Any steps, and why
15 | The output and its thresholds | methods-decisions | Their clinical reason
16 | How the test data differ from the training data | characteristics | Differences of setting
17 | Ethical approval and consent
18a | Funding
18b | Conflicts of interest
18c | The protocol
18d | Registration
18e | Access to the data
18f | Access to the code | methods-software | Where your params and notebooks are
19 | Involvement of patients and the public
20a | The flow of participants | flow | Exclusions before fedlens read the data
20b | Their characteristics | characteristics | What the label sheet lacks
20c | Test patients beside training patients | splits | Their other characteristics
21 | Participants and events in each analysis | splits flow
22 | The full model | methods-model | Where others can get it
23a | Performance with intervals | performance by-subgroup calibration
23b | Performance across sites | by-site gain
24 | Results of updating the model
25 | Interpretation
26 | Limitations | limits | Those of the data and the design
27a | Poor or missing input in use | answers | What users should then do
27b | What users must do and know
27c | Next steps
"""
_CLAIM = """
1 | Naming the study as one of AI
2 | The abstract
3 | The background and the intended use
4 | The aims
5 | Prospective or retrospective
6 | The goal
7 | The sources of data | sources flow | The places and dates
8 | Inclusion and exclusion | flow | The criteria
9 | Preprocessing | methods-images
10 | Subsets of the data | flow methods-data
11 | De-identification
12 | Missing data | flow | Why files or labels are missing
13 | How the images were acquired
14 | The reference standard
15 | Why that standard
16 | Who labelled the images
17 | How the test set was labelled
18 | Agreement between raters
19 | How the data were divided | methods-data splits
20 | The level at which the parts are disjoint | methods-data audit
21 | The intended size | precision sample-size | How it was decided
22 | The model | methods-model
23 | The software | methods-software
24 | The initial weights | methods-model
25 | The training | methods-training
26 | How the final model was chosen | methods-training | Any earlier trials or search
27 | Ensembles | methods-training
28 | The metrics | methods-statistics performance
29 | Uncertainty and significance | methods-statistics
30 | Robustness | cross-site lesion-hidden | Any further analysis
31 | Explainability | faithfulness lesion-head
32 | Internal testing | performance
33 | External testing | external-roc-and-confusion | How that set differs
34 | Registration of a trial
35 | Numbers included and excluded | flow | Exclusions before fedlens read the data
36 | The patients' characteristics | characteristics | What the label sheet lacks
37 | Performance with its uncertainty | performance by-site
38 | Diagnostic accuracy and its precision | performance by-class
39 | Analysis of the errors | test-roc-and-confusion gallery-1 | A clinical reading of them
40 | Limitations | limits | Those of the data and the design
41 | Implications for practice
42 | The full protocol
43 | Access to software, model and data | methods-software | Where they are
44 | Funding
"""
_NOTE = (
    "The topics are in our words. Copy the pointers into the official form, which has the wording."
)


def checklists(sections: Sequence[Section]) -> Section:
    """Point from each item to the sections that answer it."""
    places = {name: section.title for section in sections for name in section.items}
    lists = {"tripod-ai": ("TRIPOD+AI", _TRIPOD), "claim": ("CLAIM, 2024 update", _CLAIM)}
    tables = {
        name: Table(title, _answers(text, places), (_NOTE,), most_rows=None)
        for name, (title, text) in lists.items()
    }
    return Section("Reporting guidelines", dict(tables))


def _answers(checklist: str, places: dict[str, str]) -> pd.DataFrame:
    rows = []
    for line in checklist.strip().splitlines():
        number, topic, items, rest = [*line.split(" | "), "", ""][:4]
        found = dict.fromkeys(places[item] for item in items.split() if item in places)
        rows.append((f"{number}. {topic}", "; ".join(found), rest if found else "All"))
    return pd.DataFrame(rows, columns=["item", "answered in", "left to the authors"])
