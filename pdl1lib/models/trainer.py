"""One optimiser step of a student and its teacher, and the state that a checkpoint holds."""

import copy
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pdl1lib.errors import CollapseError
from pdl1lib.models import cuda, hardware
from pdl1lib.models.augment import augment_tiles
from pdl1lib.models.store import save_tensors
from pdl1lib.models.tile_model import TileModel, to_input_tensor
from pdl1lib.models.winograd_training import WinogradTraining
from pdl1lib.params.models import AugmentationConfig

UNLABELED = -1  # the tile takes part in the consistency loss only
CPU_PIXELS = 32 * 256**2  # in one forward pass; a larger batch is accumulated
GPU_PIXELS_PER_GB = 12 * 256**2
MIN_MICRO_BATCH_SIZE = 4  # tiles, for batch norm
TEACHER_BATCH_MULTIPLE = 32  # on a GPU, where cuDNN plans each new shape at the cost of several passes
# A heavy consistency term makes SGD overshoot until the softmax saturates at one class.
MAX_GRADIENT_NORM = 10


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int
    batch: int
    learning_rate: float
    min_learning_rate: float
    augmentation: AugmentationConfig
    cycles: int = 1
    optimizer: str = "sgd"
    ema: float = 0  # with 0 the teacher is the student
    consistency: float = 0
    consistency_ramp: float = 0
    keep_best: bool = False  # return the epoch with the highest validation score, not the last
    precision: str = "auto"
    seed: int = 0

    def get_learning_rate(self, progress: float) -> float:
        """The learning rate at `progress`, the completed fraction of training: cosine annealing with warm restarts."""
        cosine = (1 + math.cos(math.pi * (progress * self.cycles % 1))) / 2
        return self.min_learning_rate + (self.learning_rate - self.min_learning_rate) * cosine

    def get_consistency_weight(self, progress: float) -> float:
        if progress >= self.consistency_ramp:
            return self.consistency
        return self.consistency * math.exp(-5 * (1 - progress / self.consistency_ramp) ** 2)


def compute_class_weights(targets: np.ndarray, class_count: int) -> Tensor:
    """Inverse-frequency weights, with a mean of one over the labelled tiles."""
    counts = np.bincount(targets[targets >= 0], minlength=class_count)
    return torch.tensor(counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)), dtype=torch.float32)


def compute_summed_losses(logits: Tensor, targets: Tensor, teacher_logits: Tensor, weights: Tensor) -> Tensor:
    """Weighted cross-entropy over labelled tiles, and squared distance to the teacher over the others."""
    supervised = functional.cross_entropy(logits, targets, weights, ignore_index=UNLABELED, reduction="sum")
    distance = (logits.softmax(1) - teacher_logits.softmax(1)).square().sum(1)
    return torch.stack([supervised, (distance * (targets == UNLABELED)).sum()])


def update_ema(teacher: torch.nn.Module, student: torch.nn.Module, decay: float) -> None:
    """EMA update of parameters and buffers: `teacher = decay * teacher + (1 - decay) * student`."""
    teacher_tensors, student_tensors = (
        [value for value in chain(model.parameters(), model.buffers()) if value.is_floating_point()]
        for model in (teacher, student)
    )
    get_ema_multi_avg_fn(decay)(teacher_tensors, student_tensors, None)


class Trainer:
    """Student, teacher and optimiser: the state that a checkpoint holds."""

    def __init__(self, model: TileModel, config: TrainingConfig) -> None:
        self.config = config
        self.device = hardware.get_device()
        self.dtype = hardware.get_compute_dtype(config.precision, training=True)
        self.student = copy.deepcopy(model).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.teacher = copy.deepcopy(self.student).eval() if config.ema else self.student
        self.best = copy.deepcopy(self.student) if config.keep_best else self.teacher
        trainable = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(trainable, fused=True)
            if config.optimizer == "adam"
            else torch.optim.SGD(trainable, momentum=0.9, weight_decay=1e-4, fused=True)
        )
        self.steps = 0
        self.history: list[dict[str, float]] = []
        pixels = CPU_PIXELS
        if self.device.type == "cuda":
            pixels = GPU_PIXELS_PER_GB * (torch.cuda.get_device_properties(self.device).total_memory // 2**30)
        self.micro_batch_size = max(MIN_MICRO_BATCH_SIZE, pixels // model.options["tile_px"] ** 2)

    def run_epoch(self, batches: Iterable[tuple[Tensor, np.ndarray]], count: int, weights: Tensor) -> dict[str, float]:
        epoch, weights = len(self.history), weights.to(self.device)
        total = torch.zeros(2, device=self.device)
        self.student.train()
        for index, (pixels, targets) in enumerate(batches):
            total += self.step(pixels, targets, weights, (epoch + index / count) / self.config.epochs)
        self.student.eval()
        supervised, consistency = (total / count).tolist()
        if not math.isfinite(supervised + consistency):
            raise CollapseError(f"The loss is not finite in epoch {epoch + 1}. Lower the learning rate.")
        learning_rate = self.config.get_learning_rate(epoch / self.config.epochs)
        return {
            "epoch": epoch + 1,
            "cross_entropy": supervised,
            "consistency": consistency,
            "learning_rate": learning_rate,
        }

    def step(self, pixels: np.ndarray | Tensor, targets: np.ndarray, weights: Tensor, progress: float) -> Tensor:
        """One optimiser step. Returns the two losses, each a mean over its own tiles."""
        while True:
            try:
                means = self._accumulate_gradients(torch.as_tensor(pixels), targets, weights, progress)
                break
            except torch.OutOfMemoryError as error:
                self.micro_batch_size = min(self.micro_batch_size, len(targets)) // 2
                if self.micro_batch_size < MIN_MICRO_BATCH_SIZE:
                    raise cuda.make_memory_error(f"training on {MIN_MICRO_BATCH_SIZE} tiles") from error
                self.optimizer.zero_grad()
        if self.config.consistency:
            torch.nn.utils.clip_grad_norm_(self.student.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.param_groups[0]["lr"] = self.config.get_learning_rate(progress)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.config.ema:
            update_ema(self.teacher, self.student, min(1 - 1 / (self.steps + 1), self.config.ema))
        self.steps += 1
        return means

    def end_epoch(self, row: dict[str, float]) -> None:
        self.history.append(row)
        if self.config.keep_best and self.get_selected_model()[1] == len(self.history) - 1:
            self.best.load_state_dict(self.teacher.state_dict())

    def get_selected_model(self) -> tuple[TileModel, int]:
        """The selected model and its epoch index: the best (latest on a tie) with `keep_best`, else the last."""
        scores = [row["validation"] if self.config.keep_best else 0 for row in self.history]
        return self.best.eval(), len(scores) - 1 - int(np.argmax(scores[::-1]))

    def save(self, path: Path) -> None:
        tensors = {
            f"{role}/{key}": value
            for role, model in self._iterate_models()
            for key, value in model.state_dict().items()
        }
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{key}": value for key, value in state.items()}
        save_tensors(path, tensors, {"steps": self.steps, "history": self.history})

    def restore(self, path: Path) -> None:
        states: dict[int, dict[str, Any]] = {}
        with safe_open(path, "pt") as file:
            for role, model in self._iterate_models():
                model.load_state_dict({key: file.get_tensor(f"{role}/{key}") for key in model.state_dict()})
            for name in [name for name in file.keys() if name.startswith("optimiser/")]:  # noqa: SIM118
                _, index, key = name.split("/")
                parameter, value = self.optimizer.param_groups[0]["params"][int(index)], file.get_tensor(name)
                # Fused optimisers need their state in the parameter's own memory layout.
                value = torch.empty_like(parameter).copy_(value) if value.ndim else value
                states.setdefault(int(index), {})[key] = value
            metadata = json.loads(file.metadata()["notes"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
        self.steps, self.history = metadata["steps"], metadata["history"]

    def _iterate_models(self) -> Iterator[tuple[str, TileModel]]:
        yield "student", self.student
        if self.config.ema:
            yield "teacher", self.teacher
        if self.config.keep_best:
            yield "best", self.best

    def _accumulate_gradients(self, pixels: Tensor, targets: np.ndarray, weights: Tensor, progress: float) -> Tensor:
        counts = [max(1, int((targets >= 0).sum())), max(1, int((targets == UNLABELED).sum()))]
        means, micro_batch_count = torch.zeros(2, device=self.device), math.ceil(len(targets) / self.micro_batch_size)
        for micro_batch in zip(
            pixels.tensor_split(micro_batch_count), np.array_split(targets, micro_batch_count), strict=True
        ):
            sums = self._compute_losses(*micro_batch, weights)
            supervised, consistency = sums[0] / counts[0], sums[1] / counts[1]
            (supervised + self.config.get_consistency_weight(progress) * consistency).backward()
            means += torch.stack([supervised, consistency]).detach()
        return means

    def _compute_losses(self, pixels: Tensor, targets: np.ndarray, weights: Tensor) -> Tensor:
        tiles = to_input_tensor(pixels, self.device)
        logits = self._forward(self.student, tiles)
        teacher_logits = logits.detach().clone()
        unlabeled = np.flatnonzero(targets == UNLABELED)
        if (count := len(unlabeled)) and self.config.consistency:
            padding = -count % TEACHER_BATCH_MULTIPLE if self.device.type == "cuda" and self.config.ema else 0
            padded = np.resize(unlabeled, min(count + padding, len(targets)))
            rows = torch.from_numpy(padded).to(self.device, non_blocking=True)
            with torch.no_grad():
                teacher_logits[rows[:count]] = self._forward(self.teacher, tiles[rows])[:count]
        labels = torch.from_numpy(targets).long().to(self.device, non_blocking=True)
        return compute_summed_losses(logits, labels, teacher_logits, weights)

    def _forward(self, model: TileModel, tiles: Tensor) -> Tensor:
        augmented = augment_tiles(tiles, self.config.augmentation).contiguous(memory_format=torch.channels_last)
        if self.dtype != torch.float32:
            with torch.autocast(self.device.type, self.dtype):
                return model(augmented)
        with WinogradTraining() if hardware.supports_onednn() else nullcontext():
            return model(augmented)
