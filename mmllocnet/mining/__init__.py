"""Mining instances from region scores and tags. Nothing here knows the model."""

from .affinity import AffinityMiner
from .consensus import Consensus, compute_view_agreement
from .grouping import InstanceGrouper
from .heatmap import HeatmapMiner, object_heatmap
from .multi_cue import MultiCueMiner
from .selectors import ClusterSelector, DiverseSelector, TopSelector

__all__ = [
    'AffinityMiner',
    'ClusterSelector',
    'Consensus',
    'DiverseSelector',
    'HeatmapMiner',
    'InstanceGrouper',
    'MultiCueMiner',
    'TopSelector',
    'compute_view_agreement',
    'object_heatmap',
]
