"""Datasets of tagged images. In training, their data infos and samples hold no boxes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from ..utils.errors import InputError
from ..utils.files import PathLike
from .pipeline import build_pipeline
from .readers import VOC_CLASSES, Catalog, read_coco, read_directory, read_voc
from .readers.box_frames import align_boxes
from .readers.catalog import casefold_name
from .readers.proposal_files import read_proposals

MAX_CLASSES = 2000


class TagDataset(BaseDetDataset):
    """Images with ``tags`` (class indices), and in ``test_mode`` any ground-truth ``instances``.

    ``metainfo=dict(classes=...)`` chooses some of the data's classes and their order.
    ``filter_cfg=dict(filter_empty_gt=True)`` drops the images that have none of them.
    ``proposal_file`` gives proposals from another project, in place of generated ones.

    Args:
        difficult_tags: If False, a training sample has no tag for a class whose objects are all
            difficult or crowds. The data info keeps the tag, so that the class is localised.

    Attributes:
        description: The layout and the size of the data, in one line.
        notes: Warnings about what was not used.
    """

    def __init__(
        self,
        pipeline: Sequence[Any] = (),
        data_root: Any = '',
        difficult_tags: bool = True,
        **options: Any,
    ) -> None:
        self.root, self.notes = Path(os.path.abspath(Path(data_root).expanduser())), list[str]()
        self.description, self.difficult_tags = '', difficult_tags
        super().__init__(pipeline=build_pipeline(pipeline), data_root=str(self.root), **options)

    def read(self) -> Catalog:
        """Return the images, with boxes in their upright pixels, and all of their classes."""
        raise NotImplementedError

    def load_data_list(self) -> list[dict[str, Any]]:
        catalog = self.read()
        self.notes, self.description = catalog.notes, catalog.description
        classes = self._metainfo['classes'] = tuple(
            self._metainfo.get('classes') or catalog.classes
        )
        if len(classes) > MAX_CLASSES:
            raise InputError(f'{self.root} has {len(classes)} classes; the limit is {MAX_CLASSES}.')
        labels = {casefold_name(name): label for label, name in enumerate(classes)}
        # A small test set need not hold every class.
        if not self.test_mode and (unknown := labels.keys() - map(casefold_name, catalog.classes)):
            raise InputError(
                f'Unknown classes {sorted(unknown)}: {self.root} has {list(catalog.classes)}.'
            )
        if not catalog.records:
            raise InputError(f'No images are listed in {self.root}.')

        proposals = self.proposal_file and read_proposals(
            self.root / self.proposal_file, catalog.records
        )
        data_list = []
        for index, record in enumerate(catalog.records):
            info: dict[str, Any] = dict(
                img_id=index if record.image_id is None else record.image_id,
                img_path=str(record.path),
                file_name=Path(os.path.relpath(record.path, self.root)).as_posix(),
                tags=sorted(
                    {labels[tag] for tag in map(casefold_name, record.tags) if tag in labels}
                ),
            )
            if proposals:
                info['proposals'], scores = proposals[index]
                if scores is not None:
                    info['proposal_scores'] = scores
            if record.instances is not None:
                info['instances'] = [
                    dict(
                        bbox=list(box),
                        bbox_label=labels[casefold_name(name)],
                        ignore_flag=int(difficult),
                    )
                    for name, box, difficult in record.instances
                    if casefold_name(name) in labels
                ]
            data_list.append(info)
        return data_list

    def load_proposals(self) -> None:
        """They are read with the images, in more formats and without running a pickle's code."""

    def filter_data(self) -> list[dict[str, Any]]:
        if (self.filter_cfg or {}).get('filter_empty_gt'):
            return [info for info in self.data_list if info['tags']]
        return self.data_list

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        if not self.test_mode:
            info.pop('instances', None)
        return info

    def get_ground_truth(self, index: int) -> list[dict[str, Any]] | None:
        """The ``instances`` that test mode gives at ``index``, or None if boxes are unknown."""
        return super().get_data_info(index).get('instances')

    def get_cat_ids(self, idx: int) -> list[int]:
        return self.get_data_info(idx)['tags']

    def prepare_data(self, idx: int) -> Any:
        info = {**self.get_data_info(idx), 'num_classes': len(self._metainfo['classes'])}
        if not self.difficult_tags and (instances := self.get_ground_truth(idx)):
            labels = {item['bbox_label'] for item in instances}
            easy_labels = {item['bbox_label'] for item in instances if not item['ignore_flag']}
            info['tags'] = sorted(set(info['tags']) - (labels - easy_labels))
        return self.pipeline(info)


@DATASETS.register_module()
class VOCTagDataset(TagDataset):
    """PASCAL VOC. In ``test_mode``, the ``test`` split of a year after 2007 needs no XML files.

    Args:
        year: 2007 or 2012: ``data_root`` holds ``VOC<year>``.
        splits: Lists in ``ImageSets/Main``, such as ``('train', 'val')``.
    """

    def __init__(
        self, year: int = 2007, splits: str | Sequence[str] = 'train', **options: Any
    ) -> None:
        self.year, self.splits = year, [splits] if isinstance(splits, str) else splits
        super().__init__(**options)

    def read(self) -> Catalog:
        directory = self.root / f'VOC{self.year}'
        if not directory.is_dir():
            raise InputError(
                f'{directory}: no such directory. Give the VOCdevkit directory with --data-root.'
            )
        known_classes = (*VOC_CLASSES, *self._metainfo.get('classes', ()))
        private_split = 'test' if self.test_mode and int(self.year) > 2007 else None
        catalog = read_voc(directory, self.splits, known_classes, private_split)
        # Classes beyond VOC's own exist only if the annotations use them.
        used = {casefold_name(tag): None for record in catalog.records for tag in record.tags}
        classes = tuple(dict.fromkeys((*VOC_CLASSES, *used)))
        description = f'VOC {self.year} ({" + ".join(self.splits)}): {len(catalog.records)} images'
        return Catalog(align_boxes(catalog.records), classes, description=description)


@DATASETS.register_module()
class CocoTagDataset(TagDataset):
    """A COCO ``ann_file``, with its images under ``data_prefix['img']``."""

    def read(self) -> Catalog:
        directory = Path(self.data_prefix.get('img', self.root))
        catalog = read_coco(path := Path(self.ann_file), directory.joinpath)
        # CocoMetric reads the boxes from the file itself, so it would not see transformed ones.
        catalog.records = align_boxes(catalog.records, allow_transform=not self.test_mode)
        catalog.description = f'a COCO dataset ({path.name}): {len(catalog.records)} images'
        return catalog


@DATASETS.register_module()
class FolderTagDataset(TagDataset):
    """A user's own directory, in any layout that ``docs/data.md`` lists.

    Args:
        held_out: Read the held-out split. If there is none, the training images are read.
        layout: A key of ``LAYOUTS`` or the path of a label file. By default it is detected.
    """

    def __init__(
        self, held_out: bool = False, layout: PathLike | None = None, **options: Any
    ) -> None:
        self.held_out, self.layout = held_out, layout
        super().__init__(**options)

    def read(self) -> Catalog:
        catalog = read_directory(self.root, self.held_out, self.layout)
        catalog.records = align_boxes(catalog.records)
        return catalog


def get_data_infos(dataset: Any) -> list[dict[str, Any]]:
    """Return the data info of each image of a dataset, which may be wrapped."""
    return [dataset.get_data_info(index) for index in range(len(dataset))]
