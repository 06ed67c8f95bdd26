"""Checking a dataset before training."""

import copy
from collections.abc import Iterator

from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from terminaltables import AsciiTable

from ..datasets import get_data_infos
from ..datasets.checks import check_duplicates, check_images, check_tags, count_tags
from ..datasets.pipeline import get_bit_depth
from ..utils.configs import find_leaf_datasets, with_ground_truth
from ..utils.errors import InputError, MissingFileError
from ..utils.images import merge_bit_depths
from .bit_depth import apply_bit_depth, describe_bit_depth
from .proposal_recall import describe_proposal_recall

RECALL_IMAGES = 100


def check_data(cfg: Config) -> Iterator[str]:
    """Describe a config's training data, line by line.

    Raises:
        InputError: After the description, with all that would stop a training run.
    """
    pipeline = find_leaf_datasets(cfg.test_dataloader)[0]['pipeline']
    dataset_cfg = with_ground_truth(cfg.train_dataloader.dataset, copy.deepcopy(pipeline))
    dataset = DATASETS.build(dataset_cfg)
    infos = get_data_infos(dataset)
    counts = count_tags(infos, dataset.metainfo['classes'])
    untagged_count = sum(not info['tags'] for info in infos)
    if description := getattr(dataset, 'description', ''):
        yield f'Found {description}'
    yield f'{len(infos)} training images, {len(counts)} classes, {untagged_count} with no tag'
    yield AsciiTable([['class', 'images'], *map(list, counts.items())]).table

    warnings, errors, test_infos = list(getattr(dataset, 'notes', ())), [], []
    try:
        test_infos = get_data_infos(DATASETS.build(cfg.test_dataloader.dataset))
    except MissingFileError as error:
        warnings.append(f'There will be no evaluation on a test set. {error}')
    except InputError as error:
        errors.append(str(error))
    warnings += check_duplicates(infos, test_infos)
    try:
        warnings += check_tags(counts, len(infos))
    except InputError as error:
        errors.append(str(error))
    yield from (f'warning: {warning}' for warning in warnings)
    try:
        bit_depth = check_images(info['img_path'] for info in (*infos, *test_infos))
    except InputError as error:
        errors.append(str(error))
    if errors:
        raise InputError('\n'.join(errors))
    if bit_depth := merge_bit_depths(bit_depth, get_bit_depth(cfg.to_dict())):
        yield describe_bit_depth(bit_depth)
        apply_bit_depth(dataset, dataset_cfg, bit_depth)

    annotated = [
        i for i, x in enumerate(infos) if any(not o['ignore_flag'] for o in x.get('instances', ()))
    ]
    # A dense head's boxes do not depend on phase one's proposals.
    view_head = MODELS.get((cfg.model.get('view_head') or {}).get('type', 'MLLocNetRoIHead'))
    if annotated and hasattr(view_head, 'score_regions'):
        yield describe_proposal_recall(
            cfg, dataset, annotated[:: -(-len(annotated) // RECALL_IMAGES)]
        )
    yield 'Ready to train.'
