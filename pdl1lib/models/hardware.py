"""Selection of the device, dtype and thread count."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from pdl1lib.models.cuda import warn_of_unusable_gpu


def get_devices() -> list[torch.device]:
    """Every visible GPU, or the CPU."""
    if not torch.cuda.is_available():
        warn_of_unusable_gpu()
        return [torch.device("cpu")]
    torch.backends.cudnn.allow_tf32 = False  # by default, fp32 convolutions keep 10 bits of mantissa
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def get_device() -> torch.device:
    """The device for training."""
    return get_devices()[0]


def get_compute_dtype(precision: str, training: bool = False) -> torch.dtype:
    """Half precision only where the hardware has instructions for it; emulated, it is slower than fp32."""
    if precision != "auto":
        return torch.float32
    if torch.cuda.is_available():
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float32 if training else torch.float16  # fp16 gradients would underflow
    return torch.bfloat16 if has_cpu_feature("avx512_bf16") else torch.float32


def get_numerics(precision: str, training: bool = False) -> tuple[str, str]:
    """The device type and dtype name, on which results depend beyond fp32 rounding."""
    return get_device().type, str(get_compute_dtype(precision, training)).removeprefix("torch.")


def has_cpu_feature(name: str) -> bool:
    """Older versions of torch have only a private query. If there is neither, the feature is not used."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(name))
    private_query = {"avx512_bf16": "_is_avx512_bf16_supported", "avx512_vnni": "_is_vnni_supported"}[name]
    return getattr(torch.cpu, private_query, lambda: False)()


def supports_onednn() -> bool:
    return get_device().type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def supports_int8() -> bool:
    """Without VNNI, x86 sums 8-bit products in 16 bits, which can overflow."""
    return supports_onednn() and has_cpu_feature("avx512_vnni")


def create_single_threaded_pool() -> ThreadPoolExecutor:
    """A pool of `torch.get_num_threads()` workers, each with one intra-op thread."""
    thread_count = torch.get_num_threads()
    pool, all_started = ThreadPoolExecutor(thread_count), Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        torch.get_num_threads()  # the first call copies the process's setting, which would override the next line
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(initialize_thread, range(thread_count)))
    torch.set_num_threads(thread_count)  # restore the default for new threads
    return pool


def describe_device() -> str:
    devices = get_devices()
    if devices[0].type == "cuda":
        return ", ".join(map(torch.cuda.get_device_name, devices))
    return f"CPU, {torch.get_num_threads()} thread(s)"


def seed_everything(*parts: int) -> None:
    """Seed torch's global generator from `parts`, and make cuDNN deterministic."""
    torch.manual_seed(hash(parts) % 2**63)
    torch.backends.cudnn.deterministic = True
