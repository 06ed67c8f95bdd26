"""Multiple-instance heads: region features and tags in, ``(R, C)`` scores out."""

from .refinement import RefinementHead
from .wsddn import WSDDNHead

__all__ = ['RefinementHead', 'WSDDNHead']
