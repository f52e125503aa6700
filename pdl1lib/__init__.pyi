from . import milts as milts
from .baselines.attention import AttentionMilClassifier as AttentionMilClassifier
from .baselines.attention import ClamClassifier as ClamClassifier
from .baselines.attention import TransMilClassifier as TransMilClassifier
from .baselines.linear import RidgeClassifier as RidgeClassifier
from .cohort.labels import Cohort as Cohort
from .inference.loading import load_model as load_model
from .milts.classifier import MiltsClassifier as MiltsClassifier
from .model_selection.metrics import evaluate_predictions as evaluate_predictions
from .model_selection.workflows import compare_methods as compare_methods
from .model_selection.workflows import cross_validate as cross_validate
from .model_selection.workflows import fit_model as fit_model
from .params.tiling import Tiling as Tiling
from .slides.slide import open_slide as open_slide

__version__: str
