"""The tumour proportion score (TPS) of IHC slides. Defaults are the dual-scale paper's, where it has one."""

from typing import Literal

from pydantic import Field

from pdl1lib.params.base import ConfigSection, HubIdOrDirectory, InputPath

PatchClass = Literal["TP", "TN", "IP", "OT", "TP1", "TP2", "TP3"]


class TpsConfig(ConfigSection):
    slides: InputPath | None = None
    """Table of IHC slides: slide_id, patient_id, path; optional annotations, tps (percent), split, mpp."""
    patches: InputPath | None = None
    """Ready-cut training patches, as CLASS/PATIENT/image, beside or instead of annotations."""
    classes: dict[str, PatchClass | Literal["ignore"]] = Field(default_factory=dict)
    """Your annotation or directory names, each mapped to TP, TN, IP, OT, TP1, TP2, TP3 or ignore."""
    model: InputPath | None = None
    """A saved TPS model: skip training and score the slides with it."""
    backbone: HubIdOrDirectory = "timm/vgg16.tv_in1k"
    """Pretrained network under both heads: a hub id or a local directory."""
    trained_convolutions: int = Field(5, ge=1)
    """How many of the backbone's last convolutions are trained."""
    patch_um: float = Field(64, gt=0)
    """Patch width on the slide, in microns."""
    patch_px: int = Field(128, ge=32, le=1024)
    """Patch width at the networks' input, in pixels."""
    patches_per_class: int = Field(5400, ge=1)
    """Training patches of each of TP, TN, IP and OT. A class with fewer is oversampled."""
    micro_patches_per_class: int = Field(400, ge=1)
    """Training patches of each of TP1, TP2 and TP3."""
    epochs: int = Field(30, ge=1)
    """Passes over the training patches. The epoch with the lowest validation loss is kept."""
    batch_size: int = Field(256, ge=2)
    """Patches per batch."""
    learning_rate: float = Field(0.001, gt=0)
    """SGD learning rate. With our momentum of 0.9, 0.001 takes steps as long as the paper's 0.01 with none."""
    anneal: bool = False
    """Cosine-anneal the learning rate to zero, which helps short training runs."""
    dense_units: int = Field(256, ge=1)
    """Width of the head's dense layer."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """Dropout after that layer."""
    min_tumour_patches: int = Field(20, ge=1)
    """A slide with fewer tumour patches is flagged for review."""
