"""The `fedlens` command. Heavy imports are local, so that help and params errors are quick."""

import io
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from fedlens import __version__
from fedlens.errors import FedlensError, ParamsError
from fedlens.notebook.project import demo_params, find_notebook, init_project

app = typer.Typer(
    help=f"fedlens {__version__}: federated learning research on medical images.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def init(folder: Path) -> None:
    """Copy the notebooks, params and Makefile into FOLDER."""
    init_project(folder)
    print(f"Ready. Run the demo with: make -C {shlex.quote(str(folder))}")


@app.command()
def run(
    notebook: Annotated[str, typer.Argument(help="A path, or a name such as train.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[PARAMS] [KEY=VALUE]...", show_default=False)
    ] = None,
    data: Annotated[
        str, typer.Option(help="A folder, a manifest or 'breastmnist', in place of data.sites.")
    ] = "",
    labels: Annotated[str, typer.Option(help="The label sheet of --data.")] = "",
    settings: Annotated[str, typer.Option("--set", help="Several KEY=VALUE in one text.")] = "",
) -> None:
    """Run a notebook with papermill. With neither PARAMS nor data, it runs the demo."""
    from fedlens.params import load_params
    from fedlens.params.checks import require_sources, require_weights

    params_file, overrides = _read_arguments(arguments or [], _source(data, labels), settings)
    params = load_params(params_file, overrides)
    require_sources(params.data)
    require_weights(params.model)
    source = find_notebook(notebook)

    from fedlens.notebook.runner import run_notebook

    executed = run_notebook(source, params, params_file, overrides)
    print(f"The executed notebook, with its figures: {os.path.relpath(executed)}")


def _source(data: str, labels: str) -> dict[str, Any]:
    from fedlens.params.source import Download

    if labels and not data:
        raise ParamsError("LABELS is the sheet of a folder of images. Name that with DATA too.")
    if not data:
        return {}
    origin = "download" if data in get_args(Download) and not Path(data).exists() else "path"
    return {origin: data} | ({"sheet": labels} if labels else {})


def _read_arguments(
    words: list[str], source: dict[str, Any], settings: str
) -> tuple[Path | None, dict[str, Any]]:
    from fedlens.params.yaml_text import parse_assignment

    words = [word for word in words if word]
    names_file = words and ("=" not in words[0] or os.path.isfile(words[0]))  # noqa: PTH113
    params_file = Path(words.pop(0)) if names_file else None
    try:
        words += shlex.split(settings)
    except ValueError as error:
        raise ParamsError(f"SET has an unclosed quote: {settings}. Close it.") from error
    overrides: dict[str, Any] = {"data.sites": {"data": source}} if source else {}
    overrides |= map(parse_assignment, words)
    own_data = any(
        re.fullmatch(r"data\.sites(\.[^.]+\.(path|download))?", key) for key in overrides
    )
    return params_file or (None if own_data else demo_params()), overrides


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A run id, a run folder or a bundle folder.")],
    images: Annotated[list[Path], typer.Argument(help="Image files and folders.")],
    csv: Annotated[Path | None, typer.Option(help="Write the table to this file.")] = None,
    client: Annotated[str | None, typer.Option(help="Whose model, if each has one.")] = None,
) -> None:
    """Classify images with a trained model."""
    from fedlens.models.predict import predict as classify
    from fedlens.storage.csv_files import write_csv

    table = classify(model, images, client)
    if csv:
        write_csv(table, csv)
        print(f"Wrote {len(table):,} predictions to {csv}")
    else:
        print(table.to_string(index=False, float_format="{:.4f}".format))


@app.command()
def params() -> None:
    """List every params key, with its default and meaning."""
    from fedlens.params.reference import reference_table

    print(reference_table())


@app.command()
def ui(port: Annotated[int, typer.Option(help="Port on this machine.")] = 5000) -> None:
    """Serve MLflow's interface for this folder's runs, to this machine only."""
    from fedlens.storage.locations import tracking_uri

    if tracking_uri().startswith("http"):
        print("MLFLOW_TRACKING_URI names a server that has its own interface. Open that.")
        return
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # It would start 14 more processes.
    options = ["--backend-store-uri", tracking_uri(), "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "ui", "--host=127.0.0.1", *options])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal lacks letters for.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedlens")
    except FedlensError as error:
        sys.exit(f"Error: {error}")
