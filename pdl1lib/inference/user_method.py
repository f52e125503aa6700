"""A user's fitted method in the role of a fold's model, and its state in safetensors."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdl1lib.datasets.bags import Bag
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.errors import InputError
from pdl1lib.models.aggregator import Aggregator, SlideScore


class UserAggregator(Aggregator):
    """Holds an object with `predict_score`. Saving and loading need its `state_dict` and `load_state_dict`."""

    def __init__(self, estimator: Any, feature_dim: int, state_layout: Any = None) -> None:
        super().__init__(type(estimator).__name__, feature_dim)
        self.predict_score = estimator.predict_score  # not `estimator` itself, which may be a Module
        self._state_layout = state_layout

    @classmethod
    def from_config(cls, config: dict[str, Any], method: Any) -> "UserAggregator":
        if type(method).__name__ != config["method"]:
            raise InputError(
                f"This model was fitted with the class {config['method']}, and code is not saved. "
                f"Define that class, and use load_model(directory, method={config['method']}())."
            )
        return cls(copy.deepcopy(method), config["width"], config["state_layout"])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"state_layout": _flatten_state(self._read_state(), {})}

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        tensors: dict[str, Tensor] = {}
        _flatten_state(self._read_state(), tensors)
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        self.predict_score.__self__.load_state_dict(_restore_state(self._state_layout, tensors))

    def _read_state(self) -> Any:
        estimator = self.predict_score.__self__
        if not (hasattr(estimator, "state_dict") and hasattr(estimator, "load_state_dict")):
            raise InputError(
                f"To be saved, {self.method} needs `state_dict` and `load_state_dict`. Nothing is pickled."
            )
        return estimator.state_dict()


class UserFoldModel(FoldModel):
    def _aggregate_tiles(self, bag: Bag) -> SlideScore:
        aggregator: Any = self.aggregator
        embedding, value = bag.features.mean(0), aggregator.predict_score(bag)
        score = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value, float)
        if score.size != 1 or not 0 <= score.item() <= 1:
            raise InputError(
                f"{aggregator.method}.predict_score returned {value!r}; expected one number from 0 to 1. "
                "Apply scipy.special.expit to a logit or another unbounded score."
            )
        return SlideScore(score.item(), embedding)


def _flatten_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The JSON layout of `value`, as [kind, content] pairs. Its arrays are added to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        key, is_tensor = str(len(tensors)), isinstance(value, Tensor)
        tensors[key] = value.detach().clone() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return ["tensor" if is_tensor else "array", key]
    if isinstance(value, Mapping):
        return ["dict", [_flatten_state(item, tensors) for item in value.items()]]
    if isinstance(value, list | tuple):
        return ["tuple" if isinstance(value, tuple) else "list", [_flatten_state(item, tensors) for item in value]]
    if value is None or isinstance(value, str | int | float):
        return ["scalar", value]
    raise InputError(
        f"`state_dict` holds a {type(value).__name__}; expected numeric arrays, tensors, numbers or text, in dicts "
        "and lists. Nothing is pickled."
    )


def _restore_state(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    kind, content = layout
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind == "scalar":
        return content
    return {"dict": dict, "list": list, "tuple": tuple}[kind](_restore_state(item, tensors) for item in content)
