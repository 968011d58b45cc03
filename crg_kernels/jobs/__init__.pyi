from .answering import answer
from .requests import Request

__all__ = ["Request", "answer"]
