"""Models on disk: safetensors files and a JSON card. Nothing is pickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from pdl1lib import __version__
from pdl1lib.errors import InputError
from pdl1lib.files import check_format, compute_digest, fingerprint_path, read_json, replace_atomically, write_json

FORMAT = 1
CARD_FORMAT = 2  # in version 1, `learned_from` is a list and there is no `feature_source` or feature distribution
HEADER_KEYS = ("format", "kind", "pdl1lib", "use", "parts")  # those that `save_model` adds to a card


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Any) -> None:
    with replace_atomically(path) as temporary:
        cpu_tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        # Not save_file, whose files only their owner may read.
        temporary.write_bytes(save(cpu_tensors, {"notes": json.dumps({"format": FORMAT} | metadata)}))


def save_module(path: Path, module: Any) -> None:
    """Store a module's `state_dict` with the result of its `get_config`."""
    save_tensors(path, module.state_dict(), {"blueprint": module.get_config()})


def load_module(path: Path, build: Callable[[dict[str, Any]], Any]) -> Any:
    """`build` makes an untrained module from the stored result of its `get_config`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["notes"])
        check_format(path, metadata["format"], FORMAT)
        module = build(metadata["blueprint"])
        module.load_state_dict(load_file(path))
    except (OSError, SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Copy the whole model directory again.") from error
    return module.eval()


def compute_weights_digest(module: Any) -> str:
    """A digest of the module's `state_dict` and configuration."""
    hasher = hashlib.sha256()
    for value in module.state_dict().values():
        hasher.update(value.cpu().contiguous().numpy().data)
    return compute_digest(hasher.hexdigest(), module.get_config())


def save_model(directory: Path, kind: str, card: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """Write a model directory. Files are named by digest and the card is written last, so the update is atomic."""
    previous = read_card(directory)["parts"] if (directory / "card.json").exists() else {}
    names = {id(module): f"{compute_weights_digest(module)}.safetensors" for module in set(parts.values())}
    files = {part: names[id(module)] for part, module in parts.items()}
    for module in set(parts.values()):
        save_module(directory / names[id(module)], module)
    header = {"format": CARD_FORMAT, "kind": kind, "pdl1lib": __version__, "use": "Research only, not diagnosis."}
    write_json(directory / "card.json", header | dict(card) | {"parts": files})
    for name in set(previous.values()) - set(files.values()):
        (directory / Path(name).name).unlink(missing_ok=True)


def read_card(directory: Path) -> dict[str, Any]:
    path = directory / "card.json"
    try:
        card = read_json(path)
    except (OSError, ValueError):
        raise InputError(
            f"{directory} is not a saved model: it has no readable card.json. Name a run's `model` directory."
        ) from None
    check_format(path, card.get("format"), CARD_FORMAT)
    return card


def compute_model_digest(directory: Path) -> str:
    """The card names each weights file by its digest, so it identifies the whole model."""
    return compute_digest(fingerprint_path(directory / "card.json"))
