import json

import numpy as np
import openslide
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from pdl1lib.errors import InputError
from pdl1lib.inference.commands import embed
from pdl1lib.models import hardware
from pdl1lib.models.encoders import ConvolutionalStem, load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.store import load_module, save_module
from pdl1lib.models.tile_model import TileModel, to_input_tensor
from pdl1lib.params.models import RESNET34
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import read_features

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)


def compute_cosine(first, second):
    return torch.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second)).numpy()


def save_local_encoder(directory, architecture, **options):
    network = timm.create_model(architecture, num_classes=0, **options)
    directory.mkdir()
    config = {"architecture": architecture, "num_classes": 0, "pretrained_cfg": network.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), directory / "model.safetensors")
    return network.eval()


@pytest.mark.parametrize(
    "name, mpp, precision, min_cosine, mean",
    [
        ("CMU-1-Small-Region.svs", None, "auto", 0.999, 0.999),
        ("CMU-1-Small-Region.svs", None, "int8", 0.95, 0.99),
        ("CMU-1-Small-Region.svs", 0.25, "auto", 0.95, 0.99),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.23, "auto", 0.95, 0.99),
    ],
)
def test_embed_agrees_with_openslide_and_plain_torch(real_data, tmp_path, name, mpp, precision, min_cosine, mean):
    if precision == "int8" and not hardware.supports_int8():
        pytest.skip("needs an x86 processor with VNNI")
    path = real_data / "slides" / name
    embed([path], tmp_path, RESNET34, Tiling(), mpp, precision)
    features, grid = read_features(tmp_path / f"{path.stem}.h5")
    indices = np.arange(0, len(grid), max(1, len(grid) // 12))
    with openslide.OpenSlide(path) as slide:
        regions = [slide.read_region(tuple(xy), 0, (grid.size_level0,) * 2) for xy in grid.coords[indices].tolist()]
    tiles = np.stack([region.convert("RGB").resize((256, 256), Image.Resampling.LANCZOS) for region in regions])
    scaled = torch.tensor((tiles / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        agreement = compute_cosine(
            timm.create_model(f"hf-hub:{RESNET34}", True, num_classes=0).eval()(scaled), features[indices]
        )
    assert agreement.min() >= min_cosine
    assert agreement.mean() >= mean


@pytest.mark.parametrize("architecture", ["resnet18", "resnet26d", "vgg11", "mobilenetv3_small_050", "test_vit"])
def test_the_engine_equals_the_plain_network(tmp_path, architecture):
    torch.manual_seed(0)
    if architecture == "vgg11":
        model = TileModel(load_encoder("timm/resnet18.tv_in1k"), 64)
        model.encoder.network = timm.create_model(architecture, num_classes=0, mlp_ratio=0.1)
        model = TileModel(model.encoder, 64, classes=3, dense=16)
    else:
        save_local_encoder(
            tmp_path / "own", architecture, **({"zero_init_last": False} if "resnet" in architecture else {})
        )
        model = TileModel(load_encoder(str(tmp_path / "own")), 64)
    with torch.no_grad():
        expected = model.encoder(to_input_tensor(PIXELS, torch.device("cpu"))).numpy()
    np.testing.assert_allclose(Engine(model, "fp32")(PIXELS), expected, atol=1e-3 * np.abs(expected).max())
    assert compute_cosine(Engine(model)(PIXELS), expected).min() > 0.995


@pytest.mark.parametrize("architecture", ["resnet26d", "mobilenetv3_small_050", "convnext_atto", "test_vit"])
def test_any_encoder_supports_the_default_method(tmp_path, architecture):
    save_local_encoder(tmp_path / "own", architecture)
    model = TileModel(load_encoder(str(tmp_path / "own")), 64, middle=True)
    save_module(tmp_path / "saved", model)
    with torch.no_grad():
        expected = model(to_input_tensor(PIXELS, torch.device("cpu")))
    assert (
        compute_cosine(Engine(load_module(tmp_path / "saved", TileModel.from_config), "fp32")(PIXELS), expected).min()
        > 0.9999
    )


def test_ctranspath_has_its_stem_and_768_features(tmp_path):
    original = save_local_encoder(
        tmp_path / "CTransPath", "swin_tiny_patch4_window7_224", embed_layer=ConvolutionalStem
    )
    model = TileModel(load_encoder(str(tmp_path / "CTransPath"), z_score=True), 64)
    shapes = [tuple(model.encoder.network.state_dict()[f"patch_embed.proj.{at}.weight"].shape) for at in (0, 3, 6)]
    assert shapes == [(12, 3, 3, 3), (24, 12, 3, 3), (96, 24, 1, 1)]
    torch.testing.assert_close(model.encoder.network.state_dict(), original.state_dict())
    save_module(tmp_path / "saved", model)
    features = Engine(load_module(tmp_path / "saved", TileModel.from_config), "fp32")(PIXELS[:1])
    assert features.shape == (1, 768)
    assert compute_cosine(features, Engine(model, "fp32")(PIXELS[:1] // 2 + 60)).min() > 0.99  # z-scores undo this


def test_a_transformers_encoder_uses_its_own_preprocessing_and_reloads(tmp_path):
    transformers = pytest.importorskip("transformers")
    name = "facebook/dinov2-small"
    tiles = np.stack([Image.fromarray(tile[:8, :8]).resize((224, 224)) for tile in PIXELS[:2]])
    save_module(tmp_path / "saved", TileModel(load_encoder(name), 224))
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(list(tiles), do_resize=False, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 0]
    assert (
        compute_cosine(Engine(load_module(tmp_path / "saved", TileModel.from_config), "fp32")(tiles), expected).min()
        > 0.9999
    )


def test_an_encoder_that_cannot_be_loaded_is_never_replaced(tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        load_encoder(str(tmp_path))
    save_local_encoder(tmp_path / "own", "resnet10t")
    (tmp_path / "own" / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be loaded"):
        load_encoder(str(tmp_path / "own"))
