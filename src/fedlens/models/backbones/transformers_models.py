"""ViT and DINOv2 checkpoints in the format of transformers. The feature is the class token."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedlens.errors import ModelError, first_line, listed
from fedlens.models.backbones.base import Backbone
from fedlens.models.backbones.weights_file import WEIGHTS_FILE, hub_file
from fedlens.params.model import BranchSettings

FROM_FOLDER = "transformers"
"""The backbone's name where the checkpoint is a folder, and has no name on the hub."""

_MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
_KNOWN_KEYS = frozenset({
    "apply_layernorm", "architectures", "attention_probs_dropout_prob", "drop_path_rate", "dtype",
    "encoder_stride", "head_dim", "hidden_act", "hidden_dropout_prob", "hidden_size", "image_size",
    "initializer_range", "intermediate_size", "interpolate_antialias", "interpolate_offset",
    "layer_norm_eps", "layerscale_value", "mlp_ratio", "model_type", "num_attention_heads",
    "num_channels", "num_hidden_layers", "num_register_tokens", "out_features", "out_indices",
    "patch_size", "pooler_act", "pooler_output_size", "problem_type", "qkv_bias",
    "reshape_hidden_states", "stage_names", "torch_dtype", "transformers_version",
    "use_mask_token", "use_swiglu_ffn",
})  # fmt: skip


def is_checkpoint(name: str) -> bool:
    return name == FROM_FOLDER or "/" in name


def read_config(settings: BranchSettings) -> dict[str, Any]:
    return known_config(_read_json(settings, "config.json"))


def known_config(config: dict[str, Any]) -> dict[str, Any]:
    """Other keys can name code to run, a kernel to fetch or a path of the author's."""
    if config.get("model_type") not in _MODEL_TYPES:
        raise ModelError(
            f"This checkpoint is of the type '{config.get('model_type')}'. Choose one of the types "
            f"{listed(_MODEL_TYPES)}, or a timm backbone."
        )
    return {key: value for key, value in config.items() if key in _KNOWN_KEYS}


def read_pixel_statistics(settings: BranchSettings) -> tuple[Any, Any]:
    config = _read_json(settings, "preprocessor_config.json")
    if not config.get("do_normalize", True):
        return 0.0, 1.0
    if not {"image_mean", "image_std"} <= config.keys():
        raise ModelError(
            f"{settings.backbone} states no image_mean and image_std. Set model.normalize."
        )
    return config["image_mean"], config["image_std"]


class Transformer(Backbone):
    def build(self, image_size: int) -> Iterable[nn.Module]:
        library = _library()
        config = library.AutoConfig.for_model(**self.options)
        return _blocks(library.AutoModel.from_config(config, **self._arguments()))

    def load(self, settings: BranchSettings) -> None:
        folder = settings.weights_path or _file(settings, WEIGHTS_FILE).parent
        library = _library()
        try:
            model, loading = library.AutoModel.from_pretrained(
                folder,
                config=library.AutoConfig.for_model(**self.options),
                local_files_only=True,
                output_loading_info=True,
                **self._arguments(),
            )
        except Exception as error:  # Each file format fails in its own way.
            raise ModelError(
                f"{folder} does not hold weights that fit its config.json ({first_line(error)}). "
                "Download or save the checkpoint again."
            ) from error
        if missing := sorted(key for key in loading["missing_keys"] if "mask_token" not in key):
            raise ModelError(f"The weights in {folder} lack {listed(missing, 3)}. Get them again.")
        self.blocks = nn.Sequential(*_blocks(model))

    def _arguments(self) -> dict[str, Any]:
        # The attention is named because a config could otherwise ask for a kernel from the hub.
        common = {"dtype": torch.float32, "attn_implementation": "sdpa", "trust_remote_code": False}
        return common | (
            {"add_pooling_layer": False} if self.options["model_type"] == "vit" else {}
        )


def _blocks(model: Any) -> list[nn.Module]:
    is_vit = model.config.model_type == "vit"
    model.embeddings.mask_token = None  # It serves pretraining only, and would travel.
    layers = model.layers if is_vit else model.encoder.layer
    return [_Embedding(model.embeddings, is_vit), *layers, _ClassToken(), model.layernorm]


class _Embedding(nn.Module):
    def __init__(self, embeddings: nn.Module, is_vit: bool) -> None:
        super().__init__()
        self.embeddings = embeddings
        # DINOv2 fits its position embeddings to the image unasked.
        self._arguments = {"interpolate_pos_encoding": True} if is_vit else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.embeddings(images, **self._arguments)


class _ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModelError(
            "This backbone needs the transformers extra. Run `pip install 'fedlens[transformers]'`."
        ) from error
    # It would report the classifier that we leave out; `load` checks what matters.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _file(settings: BranchSettings, name: str) -> Path:
    key, folder = settings.key, settings.weights_path
    remedy = f"For a local checkpoint, set {key}.backbone={FROM_FOLDER} and {key}.weights=FOLDER."
    if folder is None:
        if settings.backbone == FROM_FOLDER or Path(settings.backbone).is_dir():
            raise ModelError(f"'{settings.backbone}' is not a name on the hub. {remedy}")
        return hub_file(settings.backbone, name, remedy)
    if not (folder / name).is_file():
        raise ModelError(
            f"There is no {name} in {folder}. Set {key}.weights to a folder that the model and "
            "its image processor were saved in."
        )
    return folder / name


def _read_json(settings: BranchSettings, name: str) -> dict[str, Any]:
    path = _file(settings, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{path} is damaged. Download or save the checkpoint again.") from error
