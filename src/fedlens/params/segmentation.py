"""What a study of masks changes among the defaults, and the settings that it cannot have."""

from typing import Any

from fedlens.params.model import Feature, Model
from fedlens.params.train import Train

DICE_OF_ALL = "dice_of_all"
"""It counts empty masks too. Plain Dice would keep the round that outlines every image."""
FRAMES_THAT_TRAIN = 64
"""Of each volume. With fewer, a small lesion would often lie between them."""
DECODER_DEFAULTS: dict[str, Any] = {
    "optimizer": "adamw",
    "lr": 0.002,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "local_epochs": 1,
    "batch_size": 8,
}
DECODER_DEFAULTS_UNDER_DP: dict[str, Any] = {"lr": 0.004, "batch_size": 128}


def features_for_masks(model: Model, train: Train) -> tuple[Feature, ...]:
    """Return what the strategy's head takes, and refuse what neither head can do."""
    levels = {model.freeze, model.second and model.second.freeze}
    levels |= {level for stage in train.stages for level in (stage.freeze, stage.second_freeze)}
    lacking = {
        "a backbone that trains. Set model.freeze to full in every stage": levels - {"full", None},
        "a head that each site solves for. Use closed_form, or rounds": train.solves_at_sites,
        "a train.method, which fits a head to whole images. Leave it out": train.method,
        "a train.head_start. Leave it out": train.in_rounds and train.solves_a_head,
        "a ridge head that trains on. Use rounds, or leave train.fine_tune and train.start_from "
        "out": not train.in_rounds and (train.fine_tunes or train.start_from),
        "a pooling or a contrast. Leave model.pooling and model.lesion_contrast out": (
            model.pooling != "mean" or model.lesion_contrast
        ),
    }
    for what in filter(lacking.get, lacking):
        raise ValueError(f"a study of masks cannot have {what}")
    features: tuple[Feature, ...] = ("patches",) if train.in_rounds else ("lesion",)
    allowed = [features, *[("lesion",)] * (train.strategy == "auto")]
    if "features" in model.model_fields_set and model.features not in allowed:
        raise ValueError(
            "for masks, model.features follows train.strategy: closed_form fits the ridge head, "
            "and rounds train the decoder. Leave model.features out"
        )
    return features
