"""A search space: checked without PyTorch, and turned into one trial's overrides."""

import json
from typing import TYPE_CHECKING, Any

from fedlens.errors import ParamsError
from fedlens.params import Params, load_params
from fedlens.params.studies import Range

if TYPE_CHECKING:
    from optuna import Trial


def check_space(params: Params) -> None:
    """Check that each choice, and both ends of each range, is a valid value of its key."""
    if not params.tuning.space:
        raise ParamsError(
            "There is nothing to tune. Set tuning.space, as in {train.lr: {low: 0.0001, high: "
            "0.1, log: true}}."
        )
    for key, values in params.tuning.space.items():
        low, high = values.low or 0, values.high or 0
        # A point that is not whole finds a key that needs `integer`.
        inside = [] if values.integer else [low + (high - low) / 2**0.5]
        for value in values.choices or [low, high, *inside]:
            try:
                load_params(params, {key: value})
            except ParamsError as error:
                advice = " Add integer: true to its range." if [value] == inside else ""
                raise ParamsError(f"tuning.space: {error}{advice}") from None


def suggest_overrides(trial: "Trial", space: dict[str, Range]) -> dict[str, Any]:
    for key, values in space.items():
        if values.choices:
            trial.suggest_categorical(key, [_text(choice) for choice in values.choices])
        elif values.integer:
            trial.suggest_int(key, int(values.low or 0), int(values.high or 0), log=values.log)
        else:
            trial.suggest_float(key, values.low or 0, values.high or 0, log=values.log)
    return overrides_of(trial.params, space)


def overrides_of(drawn: dict[str, Any], space: dict[str, Range]) -> dict[str, Any]:
    choices = {k: {_text(c): c for c in values.choices or ()} for k, values in space.items()}
    return {key: choices[key].get(value, value) for key, value in drawn.items()}


def _text(choice: Any) -> str:
    """Optuna stores only plain values."""
    return choice if isinstance(choice, str) else json.dumps(choice)
