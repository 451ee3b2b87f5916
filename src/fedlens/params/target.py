"""`data.target` and `data.encoding`: what is predicted, and how a sheet's cells become numbers."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedlens.params.base import Name, Section

Kind = Literal["classes", "ordinal", "multilabel", "number", "mask"]
DEFAULT_METRICS: dict[Kind, str] = {
    "classes": "auc",
    "ordinal": "kappa",
    "multilabel": "auc",
    "number": "mae",
    "mask": "dice",
}
MOST_CATEGORIES = 50


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else () if value is None else value


Columns = Annotated[tuple[Name, ...], BeforeValidator(_as_list)]


class TargetSettings(Section):
    kind: Kind = "classes"
    """One of several classes, an ordered grade, any number of findings, a number, or a mask. If
    left out, `mask` where the images have masks and no classes."""
    order: tuple[Name, ...] = ()
    """The grades, from the lowest up. It can be left out if they are numbers."""
    columns: Columns = ()
    """The sheet's column with the label or, for `multilabel`, a column for each finding."""
    cuts: dict[Name, Name] = {}
    """Names a yes-or-no question about the grade, as `{referable: 2}` does for 2 and above."""

    @model_validator(mode="before")
    @classmethod
    def _bare_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.order or self.cuts) and self.kind != "ordinal":
            raise ValueError("order and cuts are for grades; set kind to ordinal")
        if self.order and len(set(self.order)) < max(2, len(self.order)):
            raise ValueError("order must name at least two grades, each once")
        if self.columns and self.kind == "mask":
            raise ValueError("a mask is no column of a sheet; leave columns out")
        if len(self.columns) > 1 and self.kind != "multilabel":
            raise ValueError("several columns are several findings; set kind to multilabel")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("columns names a column twice; name each once")
        return self

    @property
    def is_exclusive(self) -> bool:
        """Whether each case has exactly one of the classes."""
        return self.kind in ("classes", "ordinal")

    @property
    def has_auc(self) -> bool:
        return self.kind not in ("number", "mask")

    @property
    def named_classes(self) -> tuple[str, ...]:
        return self.order or (self.columns if len(self.columns) > 1 else ())


class Encoding(Section):
    mean: float | None = None
    """Of a column of numbers. It is subtracted from each."""
    deviation: float | None = Field(None, gt=0)
    """Of a column of numbers. Each is divided by it."""
    categories: tuple[Name, ...] = Field((), max_length=MOST_CATEGORIES)
    """Of any other column. A value that is not listed counts as missing."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = (self.mean is not None, self.deviation is not None, bool(self.categories))
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give a mean and a deviation, or else categories")
        return self
