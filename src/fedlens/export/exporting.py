"""`export_model`: convert, check, and keep only what has passed."""

import contextlib
import io
import json
import logging
import math
import shutil
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.errors import ModelError, ParamsError, first_line, listed, short_path
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.experiments.run import Run
from fedlens.experiments.workspace import locked
from fedlens.export.apps import write_ios_project, write_web_app
from fedlens.export.card import CARD, model_card
from fedlens.export.checking import Check, Images, MaskCheck
from fedlens.export.description import DESCRIPTION, class_texts, describe
from fedlens.export.exported import Exported
from fedlens.export.graph import DecisionGraph, Graph, MaskGraph
from fedlens.models.bundle import Bundle
from fedlens.models.exact_statistics import shareable
from fedlens.models.predict import Predictor
from fedlens.params.export import Export
from fedlens.progress import log
from fedlens.report.abstention import answer_tables
from fedlens.storage.csv_files import write_csv
from fedlens.storage.files import signature, staged, writing
from fedlens.targets.kinds import KINDS

_LIBRARIES = {"onnx": ("onnx", "onnxruntime", "onnxscript"), "coreml": ("coremltools",)}
_NO_CORE_ML = " Windows and Python 3.14 have no coremltools: set export.formats=[onnx,web] there."


def export_model(
    run: Run, overrides: Overrides = None, images: Images = None, client: str | None = None
) -> Exported:
    """Write the run's `export/` anew, and keep only the files that agree with PyTorch.

    Args:
        run: What `train` or `load_run` gave.
        overrides: Keys under `export`, as in `{"export.precisions": ["int8"]}`.
        images: Files or folders to check on, in place of the run's held-out images.
        client: Whose model, where each site has its own.

    Returns:
        The `folder`, with the `checks` of each file and any `failures`.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> exported = fedlens.export_model(run, {"export.formats": ["onnx"]})
        >>> exported.checks["file"].tolist(), exported.failures
        (['model.onnx'], {})
    """
    run = with_settings(run, overrides)
    run.bundle.require_plain("An export", KINDS)
    if run.bundle.lacks_guarantee(client) and not run.params.export.without_privacy:
        raise ParamsError(
            "This run's epsilon covers its shared model only. A site's own model has no noise, and "
            "can tell who its patients were. Leave `client` out for the shared one, or set "
            "export.without_privacy=true if the files will stay at that site."
        )
    settings = _for_this_model(run.params.export, run.bundle)
    wanted = (name for kind in settings.model_formats for name in _LIBRARIES[kind])
    if missing := [name for name in wanted if find_spec(name) is None]:
        raise ParamsError(
            f"Exporting needs {listed(missing)}. Run `pip install 'fedlens[export]'`."
            + _NO_CORE_ML * ("coremltools" in missing)
        )
    class_texts(run)  # It refuses a wrong class before the slow part.
    with shareable(run.bundle) as bundle:
        # On the CPU, as the files run. A GPU's kernels round otherwise.
        predictor, own = (Predictor(bundle, client, device="cpu") for _ in range(2))
        answers = answer_tables(bundle, predictor.name)
    check = (MaskCheck if run.params.segments else Check).of(run, predictor, client, images)
    image = run.bundle.image
    graph = (
        MaskGraph(own.network, image, own.limits)
        if run.params.segments
        else DecisionGraph(own.network, image, own.adjustment, run.bundle.target, own.limits)
    )
    description = describe(run, predictor, graph, client)
    # A client's name need not be a valid file name.
    folder = run.folder / ("export" if client is None else f"export-{signature(client)[:8]}")
    with locked(folder, "export"), writing(folder), staged(folder) as scratch:
        scratch.mkdir()
        job = _Job(scratch, settings, description, check)
        kept = {kind: job.write_models(kind, graph) for kind in settings.model_formats}
        job.write_apps(kept)
        exported = Exported(folder, pd.DataFrame(job.rows), job.failures, check.source)
        (scratch / DESCRIPTION).write_text(json.dumps(description, indent=2))
        card = model_card(run, description, [*answers, exported.table], client)
        (scratch / CARD).write_text(card, "utf-8")
        write_csv(exported.checks, scratch / "checks.csv")
        shutil.rmtree(folder, ignore_errors=True)
    for name, why in exported.failures.items():
        log.warning(f"{name} is not kept. {why}")
    log.info(f"Exported to {short_path(folder)}")
    return exported


def _for_this_model(settings: Export, bundle: Bundle) -> Export:
    """Leave out Core ML and the apps where they cannot ask for, or show, all that the model has."""
    if bundle.target.is_exclusive and bundle.reads_one_image:
        return settings
    fitting = ("onnx", "web") if bundle.outcome.kind == "mask" else ("onnx",)
    if not (others := [name for name in settings.formats if name not in fitting]):
        return settings
    why = (
        f"{listed(others)} show one class or grade for one image, and this model is of another kind"
    )
    if not (kept := tuple(name for name in settings.formats if name in fitting)):
        raise ParamsError(f"The formats {why}. Set export.formats=[{','.join(fitting)}].")
    log.warning(f"Only ONNX{', with its web app,' * ('web' in kept)} is written: {why}.")
    return settings.model_copy(update={"formats": kept})


class _Job:
    def __init__(
        self, folder: Path, settings: Export, description: Mapping[str, Any], check: Check
    ) -> None:
        self._folder, self._settings = folder, settings
        self._description, self._check = description, check
        self.rows: list[dict[str, object]] = []
        self.failures: dict[str, str] = {}

    def write_models(self, kind: str, graph: Graph) -> Path | None:
        """Write the models, and return the file for the app if it has passed."""
        log.info(f"Converting to {kind}")
        with _hushed():
            converter = _converter(kind)
        paths, converted = [], None
        for precision in self._settings.precisions:
            stem = "model" if precision == "float32" else f"model-{precision}"
            paths.append(path := self._folder / f"{stem}{converter.suffix}")
            with self._kept_if_sound(path):
                with _hushed(), _conversion_errors():
                    converted = converted or converter(graph, self._description)
                    converted.write(path, precision)
                    model = converter.open(path)
                    model(*self._check.inputs[0])
                self._judge(path, precision, self._check.measures(path, model), converter.runtime)
        return paths[0] if paths[0].exists() else None

    def _judge(self, path: Path, precision: str, measures: dict, runtime: str | None) -> None:
        most, change = getattr(self._settings.tolerance, precision), measures["largest_change"]
        untimed = {} if runtime else {"milliseconds": math.nan}
        self.rows.append({"file": path.name, **measures, **untimed, "passed": bool(change <= most)})
        if not change <= most:  # NaN fails too.
            raise ModelError(
                f"An output is off by {change:.3g}, and export.tolerance.{precision} is "
                f"{most:g}. Use a higher precision, or raise the tolerance if you accept that."
            )

    def write_apps(self, kept: Mapping[str, Path | None]) -> None:
        for app, kind in (("web", "onnx"), ("ios", "coreml")):
            if app in self._settings.formats:
                with self._kept_if_sound(folder := self._folder / app):
                    if (model := kept[kind]) is None:
                        raise ModelError("Its model, the first of export.precisions, has failed.")
                    if app == "web":
                        write_web_app(folder, model, self._description, self._settings.web_runtime)
                    else:
                        write_ios_project(folder, model, self._description)

    @contextlib.contextmanager
    def _kept_if_sound(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.failures[path.name] = str(error)
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)


def _converter(kind: str) -> Any:
    if kind == "onnx":
        from fedlens.export.onnx_files import Onnx

        return Onnx
    from fedlens.export.coreml_files import CoreMl

    return CoreMl


@contextlib.contextmanager
def _conversion_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ModelError):
        raise
    except Exception as error:  # Each converter fails in its own way on an operation that it lacks.
        raise ModelError(
            f"This model cannot be converted ({first_line(error, 200)}). Leave the format out of "
            "export.formats, or choose another backbone."
        ) from error


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """Hide the converters' pages of progress bars and notices. The check is what counts."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
