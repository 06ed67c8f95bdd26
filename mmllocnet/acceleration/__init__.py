"""Hardware-specific optimisations, applied to a built model from outside."""

from .accelerate import Acceleration, accelerate_model

__all__ = ['Acceleration', 'accelerate_model']
