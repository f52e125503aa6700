"""The one registry of method names. Reading it does not import torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from pdl1lib.errors import InputError

if TYPE_CHECKING:
    from pdl1lib.datasets.fitting import BaseMethod


class MethodEntry(NamedTuple):
    title: str
    class_path: str
    tile_training: str | None = None
    """Methods with equal values share a trained tile classifier. None for a frozen encoder."""


DEFAULT_METHOD = "ridge"
METHODS = {
    "milts": MethodEntry("MILTS", "milts.classifier:MiltsClassifier", "teacher_student"),
    "teacher_student_mean": MethodEntry(
        "Teacher-student, mean", "milts.ablations:TeacherStudentMeanClassifier", "teacher_student"
    ),
    "supervised_mean": MethodEntry("Supervised, mean", "milts.ablations:SupervisedMeanClassifier", "supervised"),
    "campanella": MethodEntry("Campanella", "baselines.campanella:CampanellaClassifier", "top_tile"),
    "clam": MethodEntry("CLAM", "baselines.attention:ClamClassifier"),
    "transmil": MethodEntry("TransMIL", "baselines.attention:TransMilClassifier"),
    "attention_mil": MethodEntry("AttentionMIL", "baselines.attention:AttentionMilClassifier"),
    "mean_logistic": MethodEntry("Logistic, mean features", "baselines.linear:LogisticClassifier"),
    "ridge": MethodEntry("Ridge", "baselines.linear:RidgeClassifier"),
}


def get_method_class(name: str) -> type["BaseMethod"]:
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'; expected one of {', '.join(METHODS)}.")
    return resolve_name(f"pdl1lib.{METHODS[name].class_path}")


def get_method_title(name: str) -> str:
    """A user's method has no entry, and goes by its class name."""
    return METHODS[name].title if name in METHODS else name


def trains_tiles(name: str) -> bool:
    return name in METHODS and METHODS[name].tile_training is not None
