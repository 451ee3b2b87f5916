"""Finding a backbone's tensors in a checkpoint, and loading them strictly: timm's skips keys."""

import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file as read_safetensors
from torch import Tensor, nn

from fedlens.errors import ModelError, first_line, listed, suggest
from fedlens.params.model import BranchSettings
from fedlens.progress import log

State = dict[str, Tensor]
Convert = Callable[[State, nn.Module], State]

_OF_PRETRAINING = ("mask_token", "decoder_", "decoder.")
_AVERAGED = ("state_dict_ema", "model_ema")
_DEEPEST = 8


class _Match(NamedTuple):
    """The tensors under one prefix, with the backbone's names."""

    state: State
    differences: list[str]


def load_file(
    backbone: nn.Module,
    file: Path,
    settings: BranchSettings,
    convert: Convert | None = None,
    ignored: tuple[str, ...] = (),
) -> None:
    """Fill every tensor of the backbone, or fail. The file may have more under `ignored`."""
    try:
        tensors = dict(_tensors(_read(file, averaged=not settings.weights_prefix)))
    except Exception as error:  # Each file format fails in its own way.
        raise ModelError(
            f"{file} does not hold weights for {settings.backbone} ({_reason(error)}). "
            "Give a safetensors or PyTorch checkpoint of that architecture."
        ) from error
    prefixes = _prefixes(tensors, backbone)
    if given := settings.weights_prefix:
        known = [prefix[:-1] for prefix in prefixes if prefix] or ["none"]
        if not (prefixes := [one for one in prefixes if one.startswith(f"{given.rstrip('.')}.")]):
            raise ModelError(f"{file} has no backbone under '{given}'. {suggest(given, known)}")
    matches = {
        prefix: _match(_under(prefix, tensors), backbone, convert, (*ignored, *_OF_PRETRAINING))
        for prefix in prefixes
    }
    fitting = [prefix for prefix, match in matches.items() if not match.differences]
    # timm's converters look under some prefixes themselves, and so find the same tensors again.
    fitting = [one for one in fitting if not any(p != one and p.startswith(one) for p in fitting)]
    if not fitting:
        nearest = min((match.differences for match in matches.values()), key=len)
        raise ModelError(
            f"{file} does not fit {settings.backbone}: they differ in {listed(nearest, 3)}. Set "
            f"{settings.key}.backbone to the architecture that the file was saved from, and "
            f"{settings.key}.options to the arguments that its card gives timm."
        )
    if len(fitting) > 1:
        raise ModelError(
            f"{file} holds several such backbones: {listed([p[:-1] for p in fitting])}. Set "
            f"{settings.key}.weights_prefix to one of these."
        )
    if outside := [key for key in tensors if not key.startswith(fitting[0])]:
        log.info(
            f"The backbone is '{fitting[0][:-1]}' in {file.name}, without {listed(outside, 2)}."
        )
    backbone.load_state_dict(matches[fitting[0]].state, strict=False)


class _Unread:
    """Stands for an object that a trainer has stored beside the weights. Its code never runs."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _UnreadDict:
    """The same for a kind of dict, since PyTorch fills only those that it knows."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _read(file: Path, averaged: bool) -> Any:
    if file.suffix == ".safetensors":
        return read_safetensors(file)
    others = ["argparse.Namespace"]  # PyTorch can list only those of its newer format.
    if zipfile.is_zipfile(file):
        others = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins = [(_UnreadDict if n.lower().endswith("dict") else _Unread, n) for n in others]
    with torch.serialization.safe_globals([*stand_ins]):
        content = torch.load(file, "cpu", weights_only=True)
    if not isinstance(content, dict):
        raise pickle.UnpicklingError
    return next(filter(None, map(content.get, _AVERAGED * averaged)), content)


def _reason(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):
        return "it is damaged, or needs code to be read; save the model's state_dict() alone"
    return first_line(error)


def _tensors(content: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Name each tensor by its path, less the part that `torch.compile` adds."""
    if isinstance(content, Tensor):
        yield ".".join(part for part in path if part != "_orig_mod"), content
    elif isinstance(content, Mapping) and len(path) < _DEEPEST:
        for key, value in content.items():
            yield from _tensors(value, (*path, *str(key).split(".")))


def _prefixes(tensors: State, backbone: nn.Module) -> list[str]:
    """List those under which there are enough tensors to be the backbone."""
    counts = Counter(key[: at + 1] for key in tensors for at, c in enumerate(key) if c == ".")
    needed = len(list(backbone.parameters()))
    return ["", *(prefix for prefix, count in counts.items() if count >= needed)]


def _under(prefix: str, tensors: State) -> State:
    return {key.removeprefix(prefix): one for key, one in tensors.items() if key.startswith(prefix)}


def _match(
    found: State, backbone: nn.Module, convert: Convert | None, ignored: tuple[str, ...]
) -> _Match:
    """Compare the tensors with the backbone's: converted, or as they are if that fits better."""
    states = [found]
    with suppress(Exception):  # A converter takes its source's names for granted.
        states.insert(0, convert(dict(found), backbone) if convert else found)
    sizes = {one.numel() for one in found.values()}
    matches = (_compared(state, backbone.state_dict(), sizes, ignored) for state in states)
    return min(matches, key=lambda match: len(match.differences))


def _compared(state: State, own: State, sizes: set[int], ignored: tuple[str, ...]) -> _Match:
    missing = [key for key in own if key not in state and "num_batches_tracked" not in key]
    extra = [key for key in state if key not in own and not key.startswith(ignored)]
    # timm would resample the first layer to another size of patch.
    resized = [
        f"the shape of {key}"
        for key in own
        if key in state
        and (
            state[key].shape != own[key].shape
            or (key == "patch_embed.proj.weight" and own[key].numel() not in sizes)
        )
    ]
    return _Match({k: v for k, v in state.items() if k in own}, missing + extra + resized)
