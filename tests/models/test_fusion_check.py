import numpy as np
import pytest
import torch
from gpu.inputs import build_model, encode_on_cpu, get_relative_error, make_pixels

from pdl1lib.errors import CollapseError, InputError
from pdl1lib.models import fusion_check, hardware, winograd
from pdl1lib.models.engine import Engine
from pdl1lib.models.fused import FusedConvolution

pytestmark = [
    pytest.mark.skipif(not hardware.supports_onednn(), reason="needs an x86 processor and no GPU"),
    pytest.mark.filterwarnings("error:The fused convolutions"),
]


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(fusion_check, "_errors", {})
    return build_model("resnet10t", 32)


def is_fused(engine):
    return any(isinstance(layer, FusedConvolution) for layer in engine._replicas[0][1].modules())


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (torch.ops.mkldnn, "_convolution_pointwise", None, "TypeError"),
        (winograd, "OUTPUT_TRANSFORM", winograd.OUTPUT_TRANSFORM.flip(0), "relative error"),
        (winograd, "OUTPUT_TRANSFORM", winograd.OUTPUT_TRANSFORM * np.nan, "relative error nan"),
    ],
)
def test_a_broken_operator_falls_back_to_plain_convolutions(model, monkeypatch, owner, name, replacement, cause):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.warns(UserWarning, match=f"failed their check on cpu \\({cause}"):
        engine = Engine(model, "fp32")
    pixels = make_pixels(3, 32)
    assert get_relative_error(engine(pixels), encode_on_cpu(model, pixels)) < 1e-5


def test_the_check_runs_once_per_architecture_and_preserves_the_random_state(model, monkeypatch):
    other_model, calls, compare = build_model("test_resnet", 32), [], fusion_check._compare_features
    monkeypatch.setattr(fusion_check, "_compare_features", lambda *arguments: calls.append(1) or compare(*arguments))
    state = torch.get_rng_state()
    assert all(is_fused(Engine(tile_model, "fp32")) for tile_model in (model, other_model, model))
    assert len(calls) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_diverged_weights_do_not_disable_fusion(model):
    model.encoder.network.bn1.weight.data.fill_(3e38)
    Engine(model, "fp32")
    assert is_fused(Engine(build_model("resnet10t", 32), "fp32"))


def test_int8_is_refused_if_its_operator_is_broken(model, monkeypatch):
    monkeypatch.setattr(hardware, "supports_int8", lambda: True)
    monkeypatch.setattr(torch.ops.onednn, "qconv_prepack", None)
    with pytest.raises(InputError, match=r"TypeError.*int8 requires them\. Use --precision auto"):
        Engine(model, "int8")


def test_cpu_features_are_off_if_torch_cannot_report_them(monkeypatch):
    for name in ("get_capabilities", "_is_avx512_bf16_supported", "_is_vnni_supported"):
        monkeypatch.delattr(torch.cpu, name, raising=False)
    assert (hardware.get_compute_dtype("auto"), hardware.supports_int8()) == (torch.float32, False)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True, raising=False)
    assert hardware.supports_int8()


def test_weights_that_are_not_finite_are_refused():
    model = build_model("test_resnet", 32)
    next(model.parameters()).data[0] = float("nan")
    with pytest.raises(CollapseError, match="weights contain NaN"):
        Engine(model)
