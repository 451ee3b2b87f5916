"""`fedlens ui` and `fedlens lab`: MLflow's interface and JupyterLab, for this machine only."""

import os
import subprocess
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from fedlens.errors import StorageError

_NO_CALLS_HOME = (
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)


def ui(
    port: Annotated[
        int | None, typer.Option(help="By default the first free one from 5000.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
) -> None:
    """Serve MLflow's interface for this folder's runs, to this machine only."""
    from fedlens.deploy.processes import LOOPBACK, end_cleanly_on_sigterm, is_open, running
    from fedlens.storage.locations import runs_folder, tracking_uri

    if tracking_uri().startswith("http"):
        print("MLFLOW_TRACKING_URI names a server that has its own interface. Open that.")
        return
    # On macOS, AirPlay has 5000.
    port = port or next((one for one in range(5000, 5100) if not is_open(LOOPBACK, one)), 5000)
    if is_open(LOOPBACK, port):
        raise StorageError(f"Port {port} is in use. Name another: fedlens ui --port {port + 1}")
    address = f"http://{LOOPBACK}:{port}/#/experiments/{_newest_experiment()}/runs"
    address += "?workflowType=machine_learning"  # And not MLflow's pages for language models.
    options = ["--backend-store-uri", tracking_uri(), f"--port={port}", "--workers=1"]
    command = [sys.executable, "-m", "mlflow", "ui", f"--host={LOOPBACK}", *options]
    no_jobs = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}  # It would start 14 more processes.
    runs_folder().mkdir(exist_ok=True)
    end_cleanly_on_sigterm()
    with suppress(KeyboardInterrupt), running(command, runs_folder() / "ui.log", no_jobs) as server:
        server.wait_for(LOOPBACK, port)
        print(f"The runs are at {address}\nCtrl-C ends it.", flush=True)
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ}):
            webbrowser.open(address)
        server.process.wait()
        server.require_alive()


def _newest_experiment() -> str:
    from fedlens.experiments.store import open_store

    with open_store() as client:
        ids = [experiment.experiment_id for experiment in client.search_experiments()]
        newest = client.search_runs(ids, max_results=1)
    return newest[0].info.experiment_id if newest else ids[0] if ids else "0"


def lab(
    port: Annotated[
        int | None, typer.Option(help="By default the first free one from 8888.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
) -> None:
    """Open the first notebook in JupyterLab, which then calls no host."""
    from fedlens.notebook.kernel import own_kernel

    command = [sys.executable, "-m", "jupyterlab", *_NO_CALLS_HOME]
    command += [f"--port={port}"] * bool(port) + ["--no-browser"] * (not browser)
    if first := min(Path("notebooks").glob("*.ipynb"), default=None):
        command.append(f"--LabApp.default_url=/lab/tree/{quote(first.as_posix())}")
    with own_kernel(), subprocess.Popen(command) as server:
        while server.returncode is None:
            with suppress(KeyboardInterrupt):  # It asks by itself whether to end.
                server.wait()
    sys.exit(server.returncode)
