"""The `export` section: which files `make export` writes, and how close to PyTorch they must be."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedlens.params.base import AbsolutePath, Name, Section, added


class Texts(Section):
    instruction: Name = (
        "Photograph the area of concern. Fill the frame, in even light, and hold still."
    )
    """What to photograph."""
    after_finding: Name = "Have a clinician examine this soon."
    """What to do next, for a class that `export.advice` does not name."""
    after_no_finding: Name = "See a clinician if something hurts, grows, bleeds or does not heal."
    """The same, for the class that is not the finding."""
    not_healthy: Name = (
        "No finding in this photo does not mean healthy: the model can miss disease."
    )
    """It always comes before that advice."""
    no_finding: Name = "No finding"
    """In place of a class called healthy or normal, or of the only class that is no finding."""
    finding: Name = added("Suspicious for {name}")
    """What the positive class is called, unless `export.labels` names it."""
    unsure: Name = "Unsure"
    after_unsure: Name = "The model cannot tell. Have a clinician look at it."
    cannot_judge: Name = "Cannot judge"
    too_small: Name = "The picture is too small. Take another photo, at full size."
    too_dark: Name = "The photo is too dark. Take another, with more light."
    too_bright: Name = "The photo is too bright. Take another, without glare."
    blurred: Name = "The photo is blurred. Hold still, let the camera focus, and take another."
    unfamiliar: Name = "This is unlike the pictures that the model knows. Take another photo."
    if_again: Name = "If that does not help, have a clinician look at it."
    unreadable: Name = "That file is not a photo that this app can open. Pick a JPEG."
    warning: Name = "For research only. This is not a diagnosis."
    privacy: Name = "The photo stays on this device, and is not stored."
    take: Name = "Take a photo"
    pick: Name = "Pick a photo"
    working: Name = "Looking at the photo…"
    failed: Name = "The model could not run. Close other apps, and try again."
    calibrated: Name = "Calibrated probability"
    not_calibrated: Name = "Score, not calibrated"
    rule: Name = "The result is “{label}” from {percent}% on."
    or_unsure: Name = added("But where the model cannot rule out another, it says “{unsure}”.")
    longest_bar: Name = added("The longest bar does not decide: rare cases must not be missed.")
    photo: Name = "The photo, as the model sees it"
    heat_map: Name = "Heat map"
    heat_note: Name = (
        "Yellow is where the model finds most for this result. That need not be a lesion."
    )
    outline_note: Name = "The blue line is where the model finds a lesion."
    version: Name = "Model {id} of {date}"
    offline: Name = "Ready to work offline. Add it to your home screen from the browser's menu."
    not_offline: Name = "Not kept for offline use. That takes HTTPS, free space and a whole upload."
    update_ready: Name = "A new version is ready."
    use_update: Name = "Use it now"
    updated: Name = "The model has been updated."
    update_incomplete: Name = "A new version is incomplete on the server, so this one stays."


Precision = Literal["float32", "float16", "int8"]


class Tolerance(Section):
    float32: float = Field(0.001, gt=0, le=1)
    """The most by which any probability of a float32 export may differ from PyTorch's."""
    float16: float = Field(0.05, gt=0, le=1)
    """The same for float16."""
    int8: float = Field(0.15, gt=0, le=1)
    """The same for int8."""


class Export(Section):
    formats: Annotated[tuple[Literal["onnx", "coreml", "web", "ios"], ...], Field(min_length=1)] = (
        "onnx",
        "coreml",
        "web",
        "ios",
    )
    """What to write. The web app brings `onnx` with it, and the iOS project `coreml`."""
    precisions: Annotated[tuple[Precision, ...], Field(min_length=1)] = ("float32",)
    """Any of `float32`, `float16` and `int8`. The apps get the first."""
    labels: dict[Name, Name] = {}
    """Class to the text that the apps show for it."""
    advice: dict[Name, Name] = {}
    """Class to what the user should do next, in place of the usual texts."""
    language: str = Field("en", pattern=r"^[A-Za-z]{2,3}(-[A-Za-z0-9]+)*$")
    """The code of the language that `texts` are in, as in `hi` or `pt-BR`."""
    texts: Texts = Texts()
    title: Name = "fedlens"
    """The apps' name on the screen."""
    images: int = Field(200, ge=1)
    """The most held-out images on which each export is compared with PyTorch."""
    tolerance: Tolerance = Tolerance()
    web_runtime: AbsolutePath | None = None
    """The npm archive of onnxruntime-web, for a machine without npm or without a network."""

    without_privacy: bool = False
    """Export a site's own model from a run under DP, though that model has no guarantee."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.precisions)) < len(self.precisions):
            raise ValueError("precisions names one twice; give each once")
        return self

    @property
    def model_formats(self) -> list[str]:
        apps = {"onnx": "web", "coreml": "ios"}
        return [name for name, app in apps.items() if {name, app} & set(self.formats)]
