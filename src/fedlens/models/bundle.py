"""The saved model: `model.json` and safetensors, with all that prediction needs.

Where each client has a model of its own, `client-N.safetensors` overlays the shared weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from fedlens import __version__
from fedlens.errors import ModelError, StorageError, listed, suggest
from fedlens.models.backbones import Blueprint
from fedlens.models.branch import Branch
from fedlens.models.checkpoint import Arrays
from fedlens.models.network import Network
from fedlens.params.data import Image
from fedlens.storage.files import read_document, write_document

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"


class Guarantee(NamedTuple):
    """Of differential privacy, for the training images."""

    epsilon: float
    delta: float
    unit: str
    holds: bool
    """False where the noise was seeded."""


@dataclass(frozen=True)
class Bundle:
    folder: Path
    classes: tuple[str, ...]
    positive: str | None
    image: Image
    backbones: tuple[Blueprint, ...]
    synthetic: bool
    cropped: bool
    clients: tuple[str, ...] = ()
    """The clients that have a model of their own; empty if there is one model."""
    shared: bool = True
    """Whether the weights without a client's overlay are a model too."""
    privacy: Guarantee | None = None

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        content = read_document(folder / DESCRIPTION, FORMAT_VERSION)
        try:
            options = content.get("backbone_options") or [{}] * len(content["backbones"])
            return cls(
                folder=folder,
                classes=tuple(content["classes"]),
                positive=content["positive"],
                image=Image.model_validate(content["preprocessing"]),
                backbones=tuple(map(Blueprint, content["backbones"], options)),
                synthetic=content["synthetic"],
                cropped=content.get("cropped", False),
                clients=tuple(content["clients"]),
                shared=content.get("shared", not content["clients"]),
                privacy=Guarantee(**content["privacy"]) if content.get("privacy") else None,
            )
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"{folder / DESCRIPTION} is damaged. Restore it from a copy."
            ) from error

    @property
    def positive_index(self) -> int | None:
        return self.classes.index(self.positive) if self.positive else None

    @property
    def cautions(self) -> list[str]:
        """What anyone who uses the model must be told of its training images."""
        cautions = []
        if self.synthetic:
            cautions.append(
                "This model was trained on synthetic images. It says nothing of real ones."
            )
        if self.cropped:
            cautions.append("This model was trained on crops around lesions. Give it such crops.")
        return cautions

    def save(self, network: Network, own: Callable[[str], Arrays]) -> None:
        self.folder.mkdir(parents=True)
        _write(network.state_dict(), self.folder / WEIGHTS)
        for client in self.clients:
            _write(
                {key: torch.tensor(array) for key, array in own(client).items()}, self._own(client)
            )
        content = {
            "fedlens": __version__,
            "classes": self.classes,
            "positive": self.positive,
            "preprocessing": self.image.model_dump(),
            "backbones": [backbone.name for backbone in self.backbones],
            "backbone_options": [backbone.options for backbone in self.backbones],
            "synthetic": self.synthetic,
            "cropped": self.cropped,
            "clients": self.clients,
            "shared": self.shared,
            "privacy": self.privacy and self.privacy._asdict(),
        }
        write_document(self.folder / DESCRIPTION, FORMAT_VERSION, content)

    def state_dict(self, client: str | None = None) -> dict[str, Tensor]:
        if not (self.shared or self.clients):
            raise ModelError(
                "Each site has layers of its own, which never left it. Use a site's copy of the "
                "model, under runs/ in its folder."
            )
        if client is None and not self.shared:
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

    def architecture(self) -> Network:
        """With random weights."""
        return Network([Branch(b, self.image.size) for b in self.backbones], len(self.classes))

    def network(self, client: str | None = None) -> Network:
        state, network = self.state_dict(client), self.architecture()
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


def _write(state: Mapping[str, Tensor], path: Path) -> None:
    # Python writes the bytes, so that a full disk is an OSError like any other. The copies part
    # tensors that share memory, which safetensors refuses.
    path.write_bytes(save({key: value.cpu().contiguous().clone() for key, value in state.items()}))
