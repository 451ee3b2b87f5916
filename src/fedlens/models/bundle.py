"""The saved model: `model.json` and safetensors, with all that prediction needs.

Where each client has a model of its own, `client-N.safetensors` overlays the shared weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedlens import __version__
from fedlens.errors import ModelError, StorageError, listed, suggest
from fedlens.models.checkpoint import Checkpoint
from fedlens.models.network import Branch, Network
from fedlens.params.data import Image
from fedlens.storage.files import read_document, write_document

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    classes: tuple[str, ...]
    positive: str | None
    image: Image
    backbones: tuple[str, ...]
    synthetic: bool
    cropped: bool
    clients: tuple[str, ...] = ()
    """The clients that have a model of their own; empty if there is one model."""

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        content = read_document(folder / DESCRIPTION, FORMAT_VERSION)
        try:
            return cls(
                folder=folder,
                classes=tuple(content["classes"]),
                positive=content["positive"],
                image=Image.model_validate(content["preprocessing"]),
                backbones=tuple(content["backbones"]),
                synthetic=content["synthetic"],
                cropped=content.get("cropped", False),
                clients=tuple(content["clients"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"{folder / DESCRIPTION} is damaged. Restore it from a copy."
            ) from error

    def save(self, network: Network, own: Mapping[str, Checkpoint]) -> None:
        self.folder.mkdir(parents=True)
        state = {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
        save_file(state, self.folder / WEIGHTS)
        for client in self.clients:
            arrays = own[client].arrays
            save_file(
                {k: torch.tensor(v).contiguous() for k, v in arrays.items()}, self._own(client)
            )
        content = {
            "fedlens": __version__,
            "classes": self.classes,
            "positive": self.positive,
            "preprocessing": self.image.model_dump(),
            "backbones": self.backbones,
            "synthetic": self.synthetic,
            "cropped": self.cropped,
            "clients": self.clients,
        }
        write_document(self.folder / DESCRIPTION, FORMAT_VERSION, content)

    def state_dict(self, client: str | None = None) -> dict[str, Tensor]:
        if client is None and self.clients:
            raise ModelError(
                f"Each client has its own model here. Name the client: {listed(self.clients)}."
            )
        if client is not None and not self.clients:
            raise ModelError("All clients share one model here. Leave the client out.")
        if client is not None and client not in self.clients:
            raise ModelError(f"There is no client '{client}'. {suggest(client, self.clients)}")
        try:
            shared = load_file(self.folder / WEIGHTS)
            return shared if client is None else shared | load_file(self._own(client))
        except (OSError, SafetensorError) as error:
            raise StorageError(
                f"The weights in {self.folder} are missing or damaged. Restore them from a copy."
            ) from error

    def network(self, client: str | None = None) -> Network:
        state = self.state_dict(client)
        network = Network([Branch(b, self.image.size) for b in self.backbones], len(self.classes))
        try:
            network.load_state_dict(state)
        except RuntimeError as error:
            raise StorageError(
                f"The weights in {self.folder} do not fit its {DESCRIPTION}. Restore both from "
                "one run."
            ) from error
        return network.eval()

    def _own(self, client: str) -> Path:
        # Numbered, since a client's name need not be a valid file name.
        return self.folder / f"client-{self.clients.index(client) + 1}.safetensors"
