"""Every task that a site answers: what it reads, what it reveals, and what it costs under DP.

The coordinator sends no other task, and a site answers no other. Handlers are not named here, since
the server reads this table and must not reach a site's data.
"""

from dataclasses import dataclass
from enum import StrEnum

from fedlens.errors import FederationError, suggest


class Reads(StrEnum):
    NOTHING = "No image"
    MANIFEST = "The manifest"
    TRAINING = "Training images"
    HELD_OUT = "Held-out images"


class Cost(StrEnum):
    """Under differential privacy."""

    FREE = "Free"
    CHARGED = "Charged"
    REFUSED = "Refused"
    HELD_OUT = "Noisy, within epsilon"
    OUTSIDE = "Outside the guarantee"
    BY_POLICY = "Only if `policy.baseline` allows it"


class Size(StrEnum):
    """How a reply's numbers compare with the patients behind them."""

    FEW = "Counts and figures"
    NOISY = "Noisy"
    WIDE = "Exact, as wide as the model"
    GRAM = "Gram matrix"


PATIENTS_PER_FEATURE = {Size.GRAM: 10, Size.WIDE: 1 / 3}
"""What a real site wants behind an exact reply. docs/privacy.md has the attacks that set them."""


@dataclass(frozen=True)
class SiteTask:
    name: str
    reads: Reads
    cost: Cost
    reveals: str
    summed: bool = False
    """Whether its reply has arrays, which secure aggregation masks."""
    category: str = "query"
    """Flower's."""
    size: Size = Size.FEW
    reads_masks: bool = False

    @property
    def message_type(self) -> str:
        return f"query.{self.name}" if self.category == "query" else self.category


_ROWS = (
    SiteTask(
        "survey", Reads.MANIFEST, Cost.OUTSIDE,
        "A real site's images and groups by split, its class names, whether it has patient "
        "ids, crops or synthetic images, a salted fingerprint, and parts of its policy. For "
        "`auto`: whether it has a GPU, its number of masks, its images' and lesions' usual size, "
        "and whether "
        "it has one class only or a rare one. Under DP, all but its training size comes from "
        "held-out images",
    ),
    SiteTask(
        "describe", Reads.MANIFEST, Cost.OUTSIDE,
        "Its name, its training and validation sizes, the classes, its version and a digest of "
        "its frozen weights",
    ),
    SiteTask(
        "resume", Reads.NOTHING, Cost.FREE,
        "Whether it still has its ledger and what it kept from earlier rounds",
    ),
    SiteTask(
        "noisy_lesion_sums", Reads.TRAINING, Cost.CHARGED,
        "Noisy sums of its patch features outside its lesions and of the contrast with those "
        "inside, and a noisy count of its lesions",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "noisy_products", Reads.TRAINING, Cost.CHARGED,
        "For each class, a noisy count and a noisy sum of its features; and, where the noise "
        "is small, noisy products of those features",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "lesion_products", Reads.TRAINING, Cost.REFUSED,
        "Its number of masks, and sums of products of patch features and masks, which give the "
        "mean features inside and outside its lesions. Zeros, if few of its groups have a mask",
        summed=True, size=Size.GRAM, reads_masks=True,
    ),
    SiteTask(
        "lesion_heads", Reads.TRAINING, Cost.REFUSED,
        "Its number of masks, and its own lesion head. Zeros, if few of its groups have a mask",
        summed=True, size=Size.NOISY, reads_masks=True,
    ),
    SiteTask(
        "healthy_peaks", Reads.TRAINING, Cost.REFUSED,
        "The count, mean and spread of the lesion map's peak in its images with an empty mask. "
        "Zeros, if few of its groups have one",
        summed=True, reads_masks=True,
    ),
    SiteTask(
        "moments", Reads.TRAINING, Cost.CHARGED,
        "The count, sum and sum of squares of its frozen features; under DP, a noisy sum",
        summed=True, size=Size.WIDE,
    ),
    SiteTask(
        "count_classes", Reads.TRAINING, Cost.REFUSED,
        "Its training images of each class",
        summed=True,
    ),
    SiteTask(
        "products", Reads.TRAINING, Cost.REFUSED,
        "Sums of products of its features and labels, which give each class's mean features",
        summed=True, size=Size.GRAM,
    ),
    SiteTask(
        "leave_out", Reads.TRAINING, Cost.REFUSED,
        "Its AUC for each candidate head that is fitted without it. It is sent the total of "
        "`products`, so it learns the others' sum: with two sites, the other's own",
        summed=True,
    ),
    SiteTask(
        "leave_groups_out", Reads.TRAINING, Cost.REFUSED,
        "Nothing. It keeps each training group's score from the head without that group. It is "
        "sent the inverse of the total of `products`, so it learns the others' sum",
    ),
    SiteTask(
        "try_penalties", Reads.TRAINING, Cost.REFUSED,
        "For each candidate penalty, its training groups' error when each is left out",
        summed=True,
    ),
    SiteTask(
        "site_head", Reads.TRAINING, Cost.REFUSED,
        "One ridge head, which shows how its classes' mean features differ. Zeros, if it has one "
        "class only. Beside the sum: whether it sent one",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "score_left_out", Reads.TRAINING, Cost.REFUSED,
        "Nothing. It keeps each training group's score from the mean head without that group",
    ),
    SiteTask(
        "own_heads", Reads.TRAINING, Cost.REFUSED,
        "Up to four ridge heads, each of which shows how its classes' mean features differ. Zeros, "
        "if it has one class only. Beside the sum: whether it sent any",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "agreeing_heads", Reads.TRAINING, Cost.REFUSED,
        "Those heads times a weight, which is low if the others' heads rank its images backwards. "
        "Beside the sum: that weight. The two sums differ by the heads of such sites",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "borrow", Reads.TRAINING, Cost.REFUSED,
        "The share of its own head that is borrowed. It is sent the total of the heads, so it "
        "learns the others' sum: with two sites, the other's own",
    ),
    SiteTask(
        "try_heads", Reads.HELD_OUT, Cost.REFUSED,
        "Its validation loss for each candidate head",
        summed=True,
    ),
    SiteTask(
        "train", Reads.TRAINING, Cost.CHARGED,
        "Its weighted change of the model, rounded if `train.update_bits` is set, its buffers "
        "and the strategy's own arrays. Beside the sum: "
        "its training loss and any steps that float16 skipped or, under DP, its epsilon",
        summed=True, category="train", size=Size.WIDE,
    ),
    SiteTask(
        "validate", Reads.HELD_OUT, Cost.OUTSIDE,
        "A confusion matrix, a loss sum and a histogram of scores. Beside the sum: its own "
        "validation metrics",
        summed=True, category="evaluate",
    ),
    SiteTask(
        "fine_tune", Reads.TRAINING, Cost.REFUSED,
        "Nothing. It trains a copy of the kept model for itself",
    ),
    SiteTask(
        "budget", Reads.NOTHING, Cost.FREE,
        "Under DP, whether it can pay for a round, its noise multiplier and its training size",
    ),
    SiteTask("account", Reads.NOTHING, Cost.FREE, "Under DP, its ledger's entries for this run"),
    SiteTask("offer_keys", Reads.NOTHING, Cost.FREE, "Two public keys for one secure sum"),
    SiteTask(
        "share_keys", Reads.MANIFEST, Cost.OUTSIDE,
        "Sealed for each other site: shares of its mask seeds, and which classes or masks it adds "
        "to the sum. Under DP, it names no training class",
    ),
    SiteTask("unmask", Reads.NOTHING, Cost.FREE, "For each site, a share of one of its seeds"),
    SiteTask(
        "keep_model", Reads.HELD_OUT, Cost.FREE,
        "Whether its training images have left-out scores. It stores the model and its scores",
    ),
    SiteTask(
        "train_alone", Reads.TRAINING, Cost.BY_POLICY,
        "Nothing by itself. `own_metrics` and the sums below then tell of the held-out scores "
        "of a model that was trained without DP",
    ),
    SiteTask(
        "own_metrics", Reads.HELD_OUT, Cost.OUTSIDE,
        "Its own metrics with their intervals, its gain over training alone, its images and "
        "groups, and which of the classes that it scores have fewer than five groups",
    ),
    SiteTask(
        "own_lesion_metrics", Reads.HELD_OUT, Cost.OUTSIDE,
        "Its pointing, Dice, IoU and false outlines, and its AUC with the lesions hidden, with "
        "their intervals",
    ),
    SiteTask(
        "count_scores", Reads.HELD_OUT, Cost.OUTSIDE,
        "Histograms of scores, a confusion matrix, reliability bins and each class's groups. For "
        "calibration, the left-out scores of its training images count too, where it has any",
        summed=True,
    ),
    SiteTask(
        "resample_scores", Reads.HELD_OUT, Cost.OUTSIDE,
        "Confusion counts, losses, calibration gaps and ranks, summed under secret random "
        "weights",
        summed=True,
    ),
    SiteTask(
        "try_scaling", Reads.HELD_OUT, Cost.REFUSED,
        "The loss of its left-out scores under one temperature and an offset for each class, with "
        "its first and second derivatives, all rounded",
        summed=True,
    ),
    SiteTask(
        "noisy_scores", Reads.HELD_OUT, Cost.HELD_OUT,
        "Under DP, a noisy histogram of its groups' scores for each class",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "warm_up", Reads.HELD_OUT, Cost.REFUSED,
        "If `policy.warm_up` allows it, the mean and mean square of each BatchNorm channel",
        summed=True, size=Size.WIDE,
    ),
    SiteTask(
        "try_statistics", Reads.HELD_OUT, Cost.FREE,
        "Nothing. It scores its images with other BatchNorm statistics",
    ),
    SiteTask(
        "usual_training_images", Reads.TRAINING, Cost.REFUSED,
        "The mean and spread of its images' brightness, sharpness and size. If "
        "`policy.feature_sums` allows it, also a sum of their features, colour and texture, with "
        "noise that hides each patient",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "usual_validation_images", Reads.HELD_OUT, Cost.HELD_OUT,
        "Under DP, the same of its validation images, with noisy histograms for the means",
        summed=True, size=Size.NOISY,
    ),
    SiteTask(
        "usual_scores", Reads.HELD_OUT, Cost.HELD_OUT,
        "The mean and spread of its images' likeness to the usual image, and for each class "
        "a histogram of its groups' scores. Under DP, a noisy histogram of the likeness alone",
        summed=True,
    ),
    SiteTask(
        "count_answers", Reads.HELD_OUT, Cost.REFUSED,
        "Its confusion matrix for each kind of answer: sure, unsure, unfamiliar and poor quality",
    ),
    SiteTask(
        "keep_limits", Reads.NOTHING, Cost.FREE,
        "Nothing. It stores the limits for abstaining in its copy of the model",
    ),
    SiteTask(
        "keep_calibration", Reads.NOTHING, Cost.FREE,
        "Nothing. It stores the calibration in its copy of the model",
    ),
)  # fmt: skip
TASKS = {task.name: task for task in _ROWS}


def site_task(name: str) -> SiteTask:
    if name not in TASKS:
        raise FederationError(
            f"'{name}' is not in the table of site tasks, so no site answers it. "
            f"{suggest(name, TASKS)}"
        )
    return TASKS[name]


def require_known_message(message_type: str) -> None:
    if message_type not in (task.message_type for task in TASKS.values()):
        raise FederationError(
            f"'{message_type}' is not in its table of site tasks. Install one version everywhere."
        )


_YES = {True: "Yes", False: "No"}


def task_table() -> str:
    """As Markdown, for the docs."""
    rows = [
        ("Task", "Reads", "Reveals", "Size", "In a secure sum", "Under DP"),
        *(
            (f"`{task.name}`", task.reads, task.reveals, task.size, _YES[task.summed], task.cost)
            for task in TASKS.values()
        ),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
