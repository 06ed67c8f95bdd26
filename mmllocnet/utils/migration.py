"""The migration of checkpoints and ``model.pth`` from format 1 to format 2.

Only names and nesting differ. The parameters keep their order, and so the optimiser's state.
"""

import re
from typing import Any

from .configs import iter_nested_dicts

Config = dict[str, Any]

_MODULES = {'fused': 'mil_branch', 'detectors': 'view_branches'}
_TYPES = {'LoadPhoto': 'LoadUprightImage', 'PhotoPreprocessor': 'MLLocNetDataPreprocessor'}
_ARGUMENTS = {
    'AffinityMiner': dict(walk_steps='diffusion_steps'),
    'BoxMeanPooler': dict(strip='context_ratio'),
    'DiverseSelector': dict(share='top_ratio'),
    'MLLocNet': dict(proposer='proposal_generator', mirror='flip_prob'),
    'RegionDropout': dict(keep='keep_ratio'),
    'RegionEncoder': dict(pooler='roi_extractor'),
    'RegionSampler': dict(
        proposals='num_proposals', copies='num_jittered_boxes', floor='min_weight'
    ),
    'ViewAdaptationNeck': dict(passthrough='identity_init'),
}
_TEST_CFG = dict(
    candidates='nms_pre',
    nested_decay='containment_penalty',
    second_look='rescore_topk',
    size_prior='area_exponent',
)


def migrate_checkpoint(checkpoint: Config) -> None:
    """Convert a checkpoint or ``model.pth`` of format 1, in place."""
    migrate_state_dict(checkpoint['state_dict'])
    migrate_state_dict(checkpoint.get('ema_state_dict', {}), 'module.')
    for key in ('recipe', 'config'):
        migrate_config(checkpoint.get(key, {}))
    _rename_keys(checkpoint.get('co_training', {}), dict(bank='pseudo_labels'))


def migrate_state_dict(state_dict: Config, prefix: str = '') -> None:
    """Rename, in place, the entries of format 1 of the ``MLLocNet`` at ``prefix``."""
    for key in list(state_dict):
        module, _, rest = key.removeprefix(prefix).partition('.')
        if key.startswith(prefix) and module in _MODULES:
            state_dict[f'{prefix}{_MODULES[module]}.{rest}'] = state_dict.pop(key)


def migrate_config(config: Config) -> None:
    """Convert a config of format 1, or the part of one that ``model.pth`` holds, in place."""
    for node in iter_nested_dicts(config):
        for key, value in list(node.items()):
            if isinstance(value, list):
                node[key] = [step for item in value for step in _unwrap_image_cache(item)]
        type_name = _get_type_name(node)
        _rename_keys(node, _ARGUMENTS.get(type_name, {}))
        if type_name in _TYPES:
            node['type'] = _TYPES[type_name]
        if type_name == 'MLLocNet':
            _rename_keys(node.get('test_cfg') or {}, _TEST_CFG)
            parts = [node.pop(x, None) for x in ('view_encoder', 'instance_head', 'region_sampler')]
            if parts[0] and parts[1]:
                arguments = zip(('encoder', 'head', 'sampler'), parts)
                node['view_head'] = dict(arguments, type='MLLocNetRoIHead')
        if patterns := node.get('custom_keys'):
            node['custom_keys'] = {
                re.sub('|'.join(_MODULES), lambda match: _MODULES[match[0]], pattern): value
                for pattern, value in patterns.items()
            }
    if config.get('default_hooks'):
        config['default_hooks'].setdefault('acceleration', dict(type='MLLocNetAccelerationHook'))


def _get_type_name(node: Any) -> str:
    return str(node.get('type')).removeprefix('mmdet.') if isinstance(node, dict) else ''


def _unwrap_image_cache(step: Any) -> list[Any]:
    return step['transforms'] if _get_type_name(step) == 'CachePicture' else [step]


def _rename_keys(node: Config, names: dict[str, str]) -> None:
    node.update({new: node.pop(old) for old, new in names.items() if old in node})
