"""Running a notebook with papermill, with its progress and tables on the terminal."""

import html
import logging
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mistune
import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode, v4, write

from fedlens import errors
from fedlens.errors import short_path
from fedlens.experiments.redaction import HIDDEN
from fedlens.experiments.workspace import one_command
from fedlens.notebook.kernel import own_kernel
from fedlens.params import Params
from fedlens.progress import REDIRECTED, is_watched
from fedlens.storage.locations import runs_folder

# A kernel that shuts down logs as errors the interrupt, and on a busy machine a socket that its
# main thread closed before its control thread had answered.
_QUIET_SHUTDOWN = (
    "--log-level=CRITICAL",
    "--IPKernelApp.exec_lines=__import__('logging').getLogger('tornado').setLevel('CRITICAL')",
)


@one_command()
def run_notebook(
    notebook: Path,
    params: Params,
    params_file: Path | None,
    overrides: dict[str, Any],
    more: dict[str, Any],
) -> Path:
    """Execute it, and return where the executed copy is kept. `more` are other parameters."""
    source = _read(notebook, more)
    stem = re.sub(r"[{}]", "", notebook.stem)  # papermill treats a path as a format string.
    folder = runs_folder() / "notebooks"
    output = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{stem}.ipynb"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise errors.StorageError(
            f"Cannot create {folder}: {error.strerror}. Work in a folder that you can write to."
        ) from error
    os.environ["FEDLENS_KEEP_FOLDER"] = "1"
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        with own_kernel(**{} if is_watched() else {REDIRECTED: "1"}):
            executed = papermill.execute_notebook(
                source,
                short_path(output),
                {"params_file": params_file and str(params_file), "overrides": overrides, **more},
                kernel_name="python3",
                progress_bar=False,
                stdout_file=sys.stdout,
                stderr_file=sys.stderr,
                on_cell_executed=_echo,
                extra_arguments=list(_QUIET_SHUTDOWN),
            )
    except papermill.PapermillExecutionError as error:
        if hasattr(errors, error.ename):
            raise errors.FedlensError(error.evalue) from None
        raise
    except DeadKernelError as error:
        raise errors.FedlensError(
            f"Python died while it ran {notebook.name}, most often for want of memory. Lower "
            "train.batch_size or data.image.size, or close other programs. Then run the same "
            "command: what has finished is kept."
        ) from error
    outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
    run_ids = dict.fromkeys(filter(None, (marks(output).get("run_id") for output in outputs)))
    for run_id in run_ids:
        log_notebook(executed, notebook.name, params, run_id)
    if len(run_ids) == 1 and (run_folder := runs_folder() / next(iter(run_ids))).is_dir():
        return output.replace(run_folder / notebook.name)
    return output


def _read(path: Path, more: dict[str, Any]) -> NotebookNode:
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise errors.ParamsError(
            f"{path} is not a notebook. Give the notebook first, then the params file."
        ) from error
    cells = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    if not all(any(name in c.source for c in cells) for name in ("params_file", "overrides")):
        raise errors.ParamsError(
            f"{path} would ignore its params. Give it a cell tagged 'parameters' that sets "
            "params_file and overrides, as 02_train has."
        )
    for name in more:
        if not any(re.search(rf"^{name} *=", cell.source, re.MULTILINE) for cell in cells):
            raise errors.ParamsError(
                f"{path.name} has no parameter '{name}'. Leave that option out."
            )
    return notebook


def _echo(cell: NotebookNode, **_: Any) -> None:
    for output in cell.get("outputs", ()):
        if marks(output).get("echo"):
            print(f"\n{output['data']['text/plain']}\n", flush=True)


_STYLE = (
    "body { font: 15px/1.45 system-ui, sans-serif; margin: 1rem; max-width: 60rem }"
    "img { max-width: 100%; height: auto } pre { white-space: pre-wrap }"
    ".input { background: #f4f4f4; padding: 0.6rem }"
    "table { border-collapse: collapse } td, th { padding: 0.15rem 0.6rem }"
)


def marks(output: NotebookNode) -> dict[str, Any]:
    """Return what `show` said of an output."""
    return output.get("metadata", {}).get("fedlens", {})


def shareable_copy(executed: NotebookNode, params: Params) -> NotebookNode:
    """Sources, and only the outputs that are marked shareable: any other may show a patient."""
    sources = params.data.sites.values()
    named = [
        params.data.split.pin,
        *(s.path for s in sources),
        *(s.masks for s in sources if s.masks != "none"),
        *(s.sheet and s.sheet.path for s in sources),
    ]
    paths = [str(path) for path in named if path]
    cells = []
    for cell in executed.cells:
        source = cell.source
        for path in sorted(paths, key=len, reverse=True):
            source = source.replace(path, HIDDEN)
        if {"parameters", "injected-parameters"} & set(cell.metadata.get("tags", ())):
            cells.append(v4.new_code_cell("# The params are logged with the run, less any path."))
        elif cell.cell_type == "code":
            outputs = [output for output in cell.outputs if marks(output).get("shareable")]
            cells.append(v4.new_code_cell(source, outputs=outputs))
        elif cell.cell_type == "markdown":
            cells.append(v4.new_markdown_cell(source))
    kept = ("kernelspec", "language_info")
    metadata = {key: value for key, value in executed.metadata.items() if key in kept}
    return v4.new_notebook(cells=cells, metadata=metadata)


def as_page(notebook: NotebookNode) -> str:
    """Write a notebook as a page that needs no other file. MLflow would show it as JSON."""
    parts = [f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>']
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            parts.append(str(mistune.html(cell.source)))
        else:
            parts.append(f'<pre class="input">{html.escape(cell.source)}</pre>')
            parts += (_as_html(output.get("data", {})) for output in cell.outputs)
    return "\n".join(parts)


def _as_html(data: dict[str, str]) -> str:
    if "image/png" in data:
        return f'<img alt="" src="data:image/png;base64,{html.escape(data["image/png"].strip())}">'
    if "text/markdown" in data:
        return str(mistune.html(data["text/markdown"]))
    return data.get("text/html") or f"<pre>{html.escape(data.get('text/plain', ''))}</pre>"


def log_notebook(executed: NotebookNode, name: str, params: Params, run_id: str) -> None:
    from fedlens.experiments.store import open_store  # Only a notebook with a run needs MLflow.
    from fedlens.experiments.tracking import is_tracked

    if not is_tracked(run_id):
        return
    with tempfile.TemporaryDirectory() as scratch, open_store() as client:
        write(shared := shareable_copy(executed, params), path := Path(scratch) / name)
        path.with_suffix(".html").write_bytes(as_page(shared).encode())
        client.log_artifacts(run_id, scratch)
