"""Two CUDA devices emulated on the CPU, by tagging storages. This checks placement, not speed or stream order."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
CROSS_DEVICE_FUNCTIONS = {"copy_", "_parse_to", "__set__", "_has_compatible_shallow_copy_type"}


def get_device(tensor):
    return getattr(tensor.untyped_storage(), "emulated_device", CPU)


def tag_tensors(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().emulated_device = device
    return result


class CudaEmulator(TorchFunctionMode):
    """Raises on operands from different devices, and on a convolution of more than `max_batch_size` tiles."""

    def __init__(self):
        super().__init__()
        self.max_batch_size = float("inf")
        self.convolutions = []  # the device index, batch size and TF32 flag of each

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return get_device(args[0]) if function.__self__.__name__ == "device" else get_device(args[0]) != CPU
        if name in ("to", "cpu"):
            device, dtype, _, memory_format = torch._C._nn._parse_to(*args[1:] or ["cpu"] * (name == "cpu"), **kwargs)
            device = device or get_device(args[0])
            options = {"memory_format": memory_format or torch.preserve_format, "copy": device != get_device(args[0])}
            return tag_tensors(args[0].to(dtype or args[0].dtype, **options), device)
        if name in CROSS_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return tag_tensors(function(*args, **kwargs | {"device": CPU}), torch.device(kwargs["device"]))
        operands = args[:1] if name in ("__getitem__", "__deepcopy__") else [args, kwargs]
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
        devices = {get_device(tensor) for tensor in tensors if tensor.ndim or get_device(tensor) != CPU} or {CPU}
        assert len(devices) == 1, f"{name} has operands on {devices}"
        (device,) = devices
        assert device == CPU or name not in ("numpy", "__array__"), f"{name} of a tensor on {device}"
        if device != CPU and name.startswith(("conv2d", "cudnn_convolution")):
            if len(args[0]) > self.max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.convolutions.append((device.index, len(args[0]), torch.backends.cudnn.allow_tf32))
        if name == "cudnn_convolution_relu":
            return tag_tensors(torch.conv2d(*args).relu(), device)
        if name == "cudnn_convolution_add_relu":
            return tag_tensors((torch.conv2d(*args[:2], *args[4:]) + args[3] * args[2]).relu(), device)
        return tag_tensors(function(*args, **kwargs), device)

    def install(self, monkeypatch):
        """Stub torch.cuda, and enter this mode in each new thread."""
        current, run_thread = threading.local(), threading.Thread.run

        def run_emulated(thread):
            with self:
                run_thread(thread)

        stubs = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "set_device": lambda index: setattr(current, "index", index),
            "current_device": lambda: getattr(current, "index", 0),
            "get_device_name": lambda _: "Emulated GPU",
            "get_device_properties": lambda _: SimpleNamespace(total_memory=2**30),
            "is_bf16_supported": lambda **_: True,
            "stream": nullcontext,
        }
        stubs |= dict.fromkeys(["Stream", "set_stream", "default_stream", "synchronize"], lambda *_: None)
        for name, stub in stubs.items():
            monkeypatch.setattr(torch.cuda, name, stub)
        monkeypatch.setattr(Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        monkeypatch.setattr(threading.Thread, "run", run_emulated)
