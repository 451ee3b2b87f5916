"""Taking what tells who trained out of a project from before 0.3.0, and out of its MLflow store."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.entities import ViewType

from fedlens.experiments.continuing import write_trained_head
from fedlens.experiments.run import MODEL, TRAINED_HEAD
from fedlens.experiments.store import open_store
from fedlens.models.bundle import DESCRIPTION, Bundle
from fedlens.models.checkpoint import is_standardized
from fedlens.models.exact_statistics import has_exact_statistics, remove_exact_statistics
from fedlens.storage.files import read_document
from fedlens.storage.locations import file_of, runs_folder, sqlite_file, tracking_uri
from fedlens.storage.run_index import SUMMARY


def bundles_here() -> list[Bundle]:
    """List the models of the project's runs, of the sites in its folder, and of a local store."""
    places = [runs_folder(), *(file.parent / "runs" for file in _site_files())]
    if (store := sqlite_file()) and store.exists():
        with open_store() as client:  # The folders also have the models that MLflow has deleted.
            experiments = client.search_experiments(ViewType.ALL)
        places += filter(None, (file_of(one.artifact_location) for one in experiments))
    files = {file for place in places for file in place.rglob(DESCRIPTION)}
    return [Bundle.open(file.parent) for file in sorted(files)]


def earlier_exports() -> list[Path]:
    """List the exports from before 0.3.0, which is when they began to name their model."""
    files = sorted(runs_folder().glob("*/export*/export.json"))
    return [file.parent for file in files if "answers" not in read_document(file, 1)]


def sanitize(bundle: Bundle) -> None:
    """Remove a model's exact statistics. A run keeps its standardisation beside its manifest."""
    run, shared = bundle.folder.parent, bundle.trained_arrays()
    if bundle.folder.name == MODEL and (run / SUMMARY).exists() and is_standardized(shared):
        write_trained_head(run / TRAINED_HEAD, shared)
    remove_exact_statistics(bundle)


def sanitize_on_server() -> Iterator[str]:
    """Do the same to each fedlens model of a tracking server, and give the ids of those changed."""
    with open_store() as client:
        experiments, token = [one.experiment_id for one in client.search_experiments()], None
        while page := client.search_logged_models(experiments, page_token=token):
            for model in page:
                if not client.list_logged_model_artifacts(model.model_id, "bundle"):
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    place = f"{model.artifact_location}/bundle"
                    copy = download_artifacts(place, dst_path=folder, tracking_uri=tracking_uri())
                    if not (Path(copy) / DESCRIPTION).exists():
                        continue
                    if has_exact_statistics(bundle := Bundle.open(Path(copy))):
                        remove_exact_statistics(bundle)
                        for file in set(bundle.folder.iterdir()) - set(bundle.frozen_files):
                            client.log_model_artifact(model.model_id, str(file), "bundle")
                        yield model.model_id
            if not (token := page.token):
                return


def _site_files() -> list[Path]:
    return [file for depth in ("*", "*/*") for file in Path.cwd().glob(f"{depth}/site.yaml")]
