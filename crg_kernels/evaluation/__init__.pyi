from .calibrating import calibrate
from .comparison import evaluate
from .scoring import score
from .tuning import tune

__all__ = ["calibrate", "evaluate", "score", "tune"]
