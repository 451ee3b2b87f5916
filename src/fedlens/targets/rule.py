"""A model's calibration and operating point, for any kind of target."""

import numpy as np
from pydantic import BaseModel, Field


class DecisionRule(BaseModel, frozen=True):
    """By default it leaves the model's outputs as they are."""

    temperature: float = 1.0
    offsets: tuple[float, ...] = ()
    """Added to the logits, after they are divided by the temperature."""
    threshold: float | None = None
    """The positive class is predicted from this probability on."""
    priors: tuple[float, ...] = ()
    """Otherwise, the class is predicted whose probability is the largest multiple of this."""
    cut_points: tuple[float, ...] = ()
    """Of grades: the expected grades at which each gives way to the next."""
    questions: dict[str, "DecisionRule"] = Field(default_factory=dict)
    """The rule of each finding, or of each cut of the grades."""

    @property
    def rescales(self) -> bool:
        return self.temperature != 1 or bool(self.offsets)

    @property
    def plain(self) -> "DecisionRule":
        """The rule alone, without what a subclass adds."""
        return DecisionRule(**{name: getattr(self, name) for name in DecisionRule.model_fields})

    def logits(self, raw: np.ndarray) -> np.ndarray:
        return raw / self.temperature + np.array(self.offsets or 0)

    def of_question(self, name: str) -> "DecisionRule":
        return self.questions.get(name, DecisionRule())
