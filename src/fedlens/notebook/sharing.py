"""The copy of an executed notebook that goes to MLflow."""

import tempfile
from pathlib import Path
from typing import Any

from nbformat import NotebookNode, v4, write

from fedlens.experiments.redaction import HIDDEN
from fedlens.params import Params

_STYLE = (
    "body { font: 15px/1.45 system-ui, sans-serif; margin: 1rem; max-width: 60rem }"
    "img { max-width: 100%; height: auto } pre { white-space: pre-wrap }"
    ".input_area { background: #f4f4f4; padding: 0.1rem 0.6rem } .anchor-link { display: none }"
    "table { border-collapse: collapse } td, th { padding: 0.15rem 0.6rem }"
)


def marks(output: NotebookNode) -> dict[str, Any]:
    """What `show` said of an output."""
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
    """MLflow shows a notebook as JSON. nbconvert's whole pages would fetch scripts from a host."""
    from nbconvert import HTMLExporter

    body, _ = HTMLExporter(
        template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True
    ).from_notebook_node(notebook)
    return f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>{body}'


def log_notebook(executed: NotebookNode, name: str, params: Params, run_id: str) -> None:
    from fedlens.experiments.store import open_store  # Only a notebook with a run needs MLflow.

    with tempfile.TemporaryDirectory() as scratch, open_store() as client:
        write(shared := shareable_copy(executed, params), path := Path(scratch) / name)
        path.with_suffix(".html").write_bytes(as_page(shared).encode())
        client.log_artifacts(run_id, scratch)
