"""Pydantic models that hold tables, as plain JSON."""

import io
import json
from typing import Annotated, Any

import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer


def _to_json(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="table", double_precision=15))


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return pd.read_json(io.StringIO(json.dumps(value)), orient="table")
    return value


Frame = Annotated[pd.DataFrame, BeforeValidator(_from_json), PlainSerializer(_to_json)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)
