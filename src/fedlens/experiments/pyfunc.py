"""A bundle as an MLflow pyfunc model. Stored models name this module: do not move it."""

import os
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from fedlens import __version__
from fedlens.models.bundle import Bundle
from fedlens.models.predict import Predictor
from fedlens.storage.locations import runs_folder


def write_pyfunc(folder: Path, run_id: str, model_id: str) -> None:
    """Write the files that describe `folder/bundle` to MLflow.

    MLflow's own `save_model` takes seconds, and copies project files from the working directory.
    """
    flavor = {
        "loader_module": __name__,
        "data": "bundle",
        "python_version": platform.python_version(),
        "env": {"virtualenv": "python_env.yaml"},
        "config": {"client": None, "device": None},
    }
    description = {
        "flavors": {"python_function": flavor},
        "mlflow_version": version("mlflow"),
        "model_id": model_id,
        "run_id": run_id,
    }
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (folder / "MLmodel").write_text(yaml.safe_dump(description))
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    # fedlens is a comment: it is not on PyPI, where pip would find a stranger's package or none.
    needs = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "timm")]
    comment = f"# and fedlens {__version__} or later, from its repository or a wheel"
    (folder / "requirements.txt").write_text("\n".join([*needs, comment, ""]))


class _Model:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Takes paths, a table of `path` and any covariates, or uint8 (height, width, 3) images."""
        predictor = self._predictor
        is_one_image = isinstance(model_input, np.ndarray) and model_input.ndim == 3
        if is_one_image or isinstance(model_input, str | os.PathLike):
            model_input = [model_input]
        if not isinstance(model_input, pd.DataFrame):
            if any(isinstance(image, np.ndarray) for image in model_input):
                return predictor(list(model_input))
            model_input = pd.DataFrame({"path": [*map(os.fspath, model_input)]}, dtype=object)
        table = predictor.of_table(model_input)
        return table if predictor.bundle.pools_images else table.drop(columns="path")


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> _Model:
    client, device = map((model_config or {}).get, ("client", "device"))
    run_id = yaml.safe_load(Path(path).with_name("MLmodel").read_bytes())["run_id"]
    bundle = replace(Bundle.open(Path(path)), run_folder=runs_folder() / run_id)
    return _Model(Predictor(bundle, client, device=device))
