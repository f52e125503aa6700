"""Tile encoders: a network together with its own preprocessing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from torch import Tensor, nn
from torch.nn import functional

from pdl1lib.errors import InputError

CTRANSPATH = "1aurent/swin_tiny_patch4_window7_224.CTransPath"


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed to rebuild an encoder offline."""

    source: str
    library: str  # timm, ctranspath or transformers
    config: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    input_px: int | None  # None where the network takes any size
    z_score: bool = False


class Encoder(nn.Module):
    """Maps RGB tiles (n, 3, h, w) in [0, 1] to features (n, feature_dim)."""

    def __init__(self, spec: EncoderSpec, network: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.network: Any = _build_network(spec) if network is None else network
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(spec.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(1, 3, 1, 1), persistent=False)

    def preprocess(self, tiles: Tensor) -> Tensor:
        input_px = self.spec.input_px
        if input_px and tiles.shape[-1] != input_px:
            tiles = functional.interpolate(tiles, (input_px, input_px), mode="bicubic", antialias=True).clamp(0, 1)
        if self.spec.z_score:
            std, mean = torch.std_mean(tiles, dim=(2, 3), keepdim=True, correction=0)
            return (tiles - mean) / std.clamp_min(1 / 255)
        return (tiles - self.mean) / self.std

    def forward(self, tiles: Tensor) -> Tensor:
        return self.network(self.preprocess(tiles))


def load_encoder(source: str, z_score: bool = False) -> Encoder:
    """Load pretrained weights by hub id or from a local directory. Raises InputError; there is no fallback model."""
    source = CTRANSPATH if source.lower() == "ctranspath" else source.removeprefix("hf-hub:")
    try:
        config = _read_config(source, "config.json")
        load = _load_timm if "architecture" in config else _load_transformers
        library, stored_config, preprocessing, network = load(source, config)
    except (OSError, RuntimeError, ValueError, EntryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"The encoder `{source}` cannot be loaded: {str(error).strip().splitlines()[0]}\n"
            "Give a hub id such as timm/resnet34.tv_in1k (a gated one needs `hf auth login`), or a directory with "
            "the model's config.json and weights, which also works offline."
        ) from error
    name = Path(source).name if Path(source).is_dir() else source
    return Encoder(EncoderSpec(name, library, stored_config, *preprocessing, z_score), network).eval()


class ConvolutionalStem(nn.Module):
    """CTransPath's replacement for Swin's patch embedding: two strided convolutions, then a pointwise one."""

    def __init__(self, img_size: Any, embed_dim: int, norm_layer: Any, **_: Any) -> None:
        super().__init__()
        self.grid_size = tuple(input_px // 4 for input_px in timm.layers.to_2tuple(img_size))
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [
                nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
            ]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = norm_layer(embed_dim)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.norm(self.proj(tiles).permute(0, 2, 3, 1))


class _ClassToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        if hasattr(model, "pooler"):  # unused, and randomly initialised if the checkpoint lacks it
            model.pooler = nn.Identity()

    def forward(self, tiles: Tensor) -> Tensor:
        states = self.model(pixel_values=tiles).last_hidden_state
        return states.mean(dim=(2, 3)) if states.ndim == 4 else states[:, 0]


_LoadedEncoder = tuple[str, dict[str, Any], tuple[tuple[float, ...], tuple[float, ...], int | None], nn.Module]


def _load_timm(source: str, config: dict[str, Any]) -> _LoadedEncoder:
    library = "ctranspath" if "ctranspath" in Path(source).name.lower() else "timm"
    scheme = "local-dir" if Path(source).is_dir() else "hf-hub"
    network: Any = timm.create_model(f"{scheme}:{source}", pretrained=True, **_get_timm_options(library))
    pretrained_config = network.pretrained_cfg
    has_fixed_size = pretrained_config.get("fixed_input_size") or hasattr(network, "patch_embed")
    preprocessing = (
        tuple(pretrained_config["mean"]),
        tuple(pretrained_config["std"]),
        pretrained_config["input_size"][-1] if has_fixed_size else None,
    )
    stored_config = {"architecture": config["architecture"], "model_args": config.get("model_args", {})}
    return library, stored_config, preprocessing, network


def _load_transformers(source: str, config: dict[str, Any]) -> _LoadedEncoder:
    library = _import_transformers()
    processor = library.AutoImageProcessor.from_pretrained(source)
    size = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    input_px = size.get("height") or size["shortest_edge"]
    model, loading_info = library.AutoModel.from_pretrained(source, output_loading_info=True)
    if missing := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
        raise ValueError(f"its weights lack {sorted(missing)[0]}")
    stored_config = {key: value for key, value in config.items() if not key.startswith("_")}
    return (
        "transformers",
        stored_config,
        (tuple(processor.image_mean), tuple(processor.image_std), input_px),
        _ClassToken(model),
    )


def _build_network(spec: EncoderSpec) -> nn.Module:
    if spec.library == "transformers":
        library = _import_transformers()
        return _ClassToken(library.AutoModel.from_config(library.AutoConfig.for_model(**spec.config)))
    if ":" in spec.config["architecture"]:
        raise InputError(f"The model names the architecture {spec.config['architecture']}, which is not timm's.")
    return timm.create_model(spec.config["architecture"], **spec.config["model_args"] | _get_timm_options(spec.library))


def _get_timm_options(library: str) -> dict[str, Any]:
    return {"num_classes": 0} | ({"embed_layer": ConvolutionalStem} if library == "ctranspath" else {})


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("This encoder needs another library: pip install transformers") from None
    return transformers


def _read_config(source: str, name: str) -> dict[str, Any]:
    path = Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
    return json.loads(path.read_bytes())
