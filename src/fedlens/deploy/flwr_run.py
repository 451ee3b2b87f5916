"""`flwr run` with a SuperLink and a Ray of its own, which call nobody and end with the command."""

import json
import os
import secrets
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from fedlens.data.cohort import prepare
from fedlens.deploy.flower.project import app_project
from fedlens.deploy.flower_app import OUTCOME
from fedlens.deploy.processes import (
    LOOPBACK,
    SUPERLINK_SECRET,
    environment,
    free_port,
    keep_loopback_direct,
    running,
    superlink_command,
)
from fedlens.errors import FederationError, ParamsError
from fedlens.experiments.plan import resolve
from fedlens.experiments.run import Run, load_run
from fedlens.experiments.simulation import Simulation
from fedlens.params import Params
from fedlens.storage.locations import cache_folder, tracking_uri


def guarded_home(home: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses where it runs, unless HOME has this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(caches / "huggingface")),
        "FEDLENS_CACHE": str(cache_folder()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It keeps Ray on loopback.
    }


def run_with_flwr(params: Params) -> Run:
    if find_spec("ray") is None:
        raise ParamsError("Flower's simulation needs Ray. Run `pip install 'fedlens[cluster]'`.")
    simulation = Simulation(resolve(params, prepare(params)))
    clients, on_cuda = simulation.clients, simulation.engine.compute.device.type == "cuda"
    del simulation
    keep_loopback_direct()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch, port, secret = Path(name), free_port(), secrets.token_hex()
        (scratch / "app").mkdir()
        config = {"project": str(Path.cwd()), "scratch": name}
        config["params"] = params.model_dump_json(exclude_unset=True)
        (scratch / "app" / "pyproject.toml").write_text(app_project(config), encoding="utf-8")
        (scratch / "config.toml").write_text(
            '[superlink]\ndefault = "own"\n[superlink.own]\n'
            f'address = "{LOOPBACK}:{port}/{secret}"\ninsecure = true\n'
        )
        variables = guarded_home(scratch)
        # Without these, Ray joins whichever cluster was last started on this machine.
        variables |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": name, "PYTHONWARNINGS": "ignore"}
        variables |= {"FLWR_HOME": name, "MLFLOW_TRACKING_URI": tracking_uri()}
        variables[SUPERLINK_SECRET] = secret
        # Flower's own workers call the runtime routes, and cannot be given the secret.
        superlink = [*superlink_command(port, "/v1/runtime/"), "--simulation", "--insecure"]
        sizes = f"num-supernodes={clients} client-resources-num-cpus=1"
        sizes += f" client-resources-num-gpus={float(on_cuda)}"
        with running(superlink, scratch / "superlink.log", variables) as flower:
            flower.wait_for(LOOPBACK, port)
            command = ["flwr", "run", f"{name}/app", "--stream", "--federation-config", sizes]
            subprocess.run(command, env=environment(variables), check=False)
        # `flwr run` exits with 0 after a failure too.
        outcome = json.loads(file.read_text()) if (file := scratch / OUTCOME).exists() else {}
    if "run" not in outcome:
        raise FederationError(
            outcome.get("error", "Flower's run has failed, as it says above. Run again to go on.")
        )
    return load_run(outcome["run"])
