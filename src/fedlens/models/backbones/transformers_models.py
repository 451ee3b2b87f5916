"""Checkpoints in the format of transformers: their configs, weights and pixel statistics."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedlens.errors import ModelError, first_line, listed
from fedlens.models.backbones.base import INPUT_SIZE, Backbone
from fedlens.models.backbones.repository import Repository, read_json
from fedlens.models.backbones.transformers_blocks import FAMILIES, VITS, ClassToken
from fedlens.params.model import PixelStatistics

FROM_FOLDER = "transformers"
"""The backbone's name where the checkpoint is a folder, and has no name on the hub."""

_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
_NO_PART_OF_IT = (
    "classifier", "pooler.", "decoder.", "text_", "visual_projection", "logit_", "mask_token",
    "position_ids",
)  # fmt: skip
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


def known_config(config: dict[str, Any]) -> dict[str, Any]:
    """Keep what describes the image encoder. Other keys can name code, a kernel or a path."""
    kind = str(config.get("model_type"))
    if kind in _TOWERS:
        config, kind = config.get("vision_config") or {}, _TOWERS[kind]
    elif kind == "vit_mae":  # Its encoder is a ViT, once it hides no patches.
        kind = "vit"
    if kind not in FAMILIES:
        raise ModelError(
            f"This checkpoint is of the type '{kind}'. Choose one of the types "
            f"{listed([*FAMILIES, 'vit_mae'], 20)}, or timm's copy of the model."
        )
    library = _library()
    own = library.CONFIG_MAPPING[kind]().to_dict().keys() - library.PreTrainedConfig().to_dict()
    known = _KNOWN_KEYS | own | {INPUT_SIZE}
    return {key: value for key, value in config.items() if key in known} | {"model_type": kind}


def read_pixel_statistics(repository: Repository) -> PixelStatistics | None:
    file = repository.find(["preprocessor_config.json", "processor_config.json"])
    config = read_json(file) if file else {}
    config = config.get("image_processor", config)
    # Ours are for pixels from 0 to 1.
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = config.get("image_mean"), config.get("image_std")
    if not config.get("do_normalize", True):
        mean, std = 0.0, 1.0
    if mean is None or std is None:
        return None
    mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
    if config.get("include_top"):  # EfficientNet's processor then divides once more.
        std = std * std
    if config.get("rescale_offset"):
        mean = mean + 1
    return PixelStatistics.model_construct(mean=(*mean / scale,), std=(*std / scale,))


class Transformer(Backbone):
    def build(self, image_size: int) -> Iterable[nn.Module]:
        self._size, kind = image_size, self.options["model_type"]
        self.is_vit = kind in VITS
        model = _library().AutoModel.from_config(self._config(), **self._arguments())
        blocks = FAMILIES[kind](model, image_size)
        has_token = any(isinstance(block, ClassToken) for block in blocks)
        # As timm names them.
        self.global_pool = "token" if has_token else "map"
        self.num_prefix_tokens = has_token + getattr(model.config, "num_register_tokens", 0)
        return blocks

    def load(self, folder: Path) -> None:
        try:
            model, loading = _library().AutoModel.from_pretrained(
                folder,
                config=self._config(),
                local_files_only=True,
                output_loading_info=True,
                **self._arguments(),
            )
        except Exception as error:  # Each file format fails in its own way.
            raise ModelError(
                f"{folder} does not hold weights that fit its config.json ({first_line(error)}). "
                "Download or save the checkpoint again."
            ) from error
        missing, extra = (
            sorted(key for key in loading[kind] if not any(part in key for part in _NO_PART_OF_IT))
            for kind in ("missing_keys", "unexpected_keys")
        )
        if missing := [key for key in missing if "num_batches_tracked" not in key]:
            raise ModelError(f"The weights in {folder} lack {listed(missing, 3)}. Get them again.")
        if extra:
            raise ModelError(
                f"The weights in {folder} have {listed(extra, 3)}, for which its config.json has "
                "no place. Correct the model_type or the sizes there."
            )
        self.blocks = nn.Sequential(*FAMILIES[self.options["model_type"]](model, self._size))

    def _config(self) -> Any:
        options = {key: value for key, value in self.options.items() if key != INPUT_SIZE}
        return _library().AutoConfig.for_model(**options)

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if self.is_vit:  # Or a config could ask for a kernel from the hub.
            arguments["attn_implementation"] = "sdpa"
        if self.options["model_type"] == "vit":
            arguments["add_pooling_layer"] = False
        return arguments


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
