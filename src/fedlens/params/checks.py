"""Checks on valid params that are quick enough to make before a kernel starts."""

from fedlens.errors import DataError, ModelError
from fedlens.params.data import Data
from fedlens.params.schema import Model, Params


def require_sources(data: Data) -> None:
    for name, source in data.sites.items():
        if source.path is not None and not source.path.exists():
            raise DataError(
                f"The folder {source.path} does not exist. Correct DATA= or "
                f"data.sites.{name}.path; a relative path starts at the working directory."
            )
        if source.sheet is not None and not source.sheet.path.is_file():
            raise DataError(
                f"The label sheet {source.sheet.path} does not exist. Correct LABELS= or "
                f"data.sites.{name}.sheet.path."
            )
    if data.split.pin is not None and not data.split.pin.is_file():
        raise DataError(f"The manifest {data.split.pin} does not exist. Correct data.split.pin.")


def require_weights(model: Model) -> None:
    if model.weights_file is not None and not model.weights_file.is_file():
        raise ModelError(
            f"The weights file {model.weights_file} does not exist. Set model.weights to a "
            "file, to 'pretrained' or to 'random'."
        )


def unused_settings(params: Params, sites: int | None = None) -> list[str]:
    """A sentence for each key that was set by hand and that this run does not use."""
    partition, train, model = params.data.partition, params.train, params.model
    kind = partition.kind_for(sites or len(params.data.sites))
    because_kind = f"data.partition.kind is {kind}"
    candidates = [
        ("data.partition.clients", partition, kind == "site", because_kind),
        ("data.partition.alpha", partition, kind != "dirichlet", because_kind),
        ("data.partition.min_groups", partition, kind != "dirichlet", because_kind),
        ("data.split.test", params.data.split, params.data.split.folds, "data.split.folds is set"),
        ("train.select_metric", train, train.select == "last", "train.select is last"),
        ("model.standardize", model, model.freeze != "full", "model.freeze is not full"),
    ]
    return [
        f"{key} has no effect, because {reason}."
        for key, section, unused, reason in candidates
        if unused and key.rpartition(".")[2] in section.model_fields_set
    ]
