"""The `export` section: which files `make export` writes, and how close to PyTorch they must be."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedlens.params.app_texts import Texts
from fedlens.params.base import AbsolutePath, Name, Section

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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.precisions)) < len(self.precisions):
            raise ValueError("precisions names one twice; give each once")
        return self

    @property
    def model_formats(self) -> list[str]:
        apps = {"onnx": "web", "coreml": "ios"}
        return [name for name, app in apps.items() if {name, app} & set(self.formats)]
