"""What the tools and other programs call."""

from .config import load_config
from .evaluation import evaluate
from .exporting import export
from .inference import Detections, Detector
from .report import write_report
from .training import train

__all__ = ['Detections', 'Detector', 'evaluate', 'export', 'load_config', 'train', 'write_report']
