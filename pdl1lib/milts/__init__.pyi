from .aggregator import compute_tile_statistics as compute_tile_statistics
from .classifier import MiltsClassifier as MiltsClassifier
from .pseudo_labels import UNLABELED as UNLABELED
from .pseudo_labels import assign_pseudo_labels as assign_pseudo_labels
