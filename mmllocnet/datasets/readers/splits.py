"""The names of dataset splits."""

import re
from enum import IntEnum
from functools import lru_cache


class Split(IntEnum):
    """An image that is listed in several splits belongs to the greatest."""

    TRAIN = 1
    TEST = 2
    VAL = 3


_SPLIT_WORDS = {
    **dict.fromkeys(('train', 'training', 'trainval'), Split.TRAIN),
    **dict.fromkeys(('val', 'valid', 'validation', 'dev', 'eval'), Split.VAL),
    **dict.fromkeys(('test', 'testing'), Split.TEST),
}
_SPLIT_WORD = re.compile(rf'(?<![a-z])({"|".join(_SPLIT_WORDS)})(?:set)?(?![a-z])')
_QUALIFIERS = re.compile(r'([\d _-]|set|split|data|images?|imgs?|jpg|list|files|seg|obj)*')


@lru_cache(maxsize=2**14)
def parse_split_name(name: str) -> Split | None:
    """Return the split that ``name`` denotes as a whole: "val2017", but not "test tube"."""
    is_split_name = _QUALIFIERS.fullmatch(remove_split_words(name))
    return find_split_word(name) if is_split_name else None


def find_split_word(name: str) -> Split | None:
    """Return the split that ``name`` mentions, as "instances_val" does, if exactly one."""
    splits = {_SPLIT_WORDS[word] for word in _SPLIT_WORD.findall(name.casefold())}
    return splits.pop() if len(splits) == 1 else None


def remove_split_words(name: str) -> str:
    """Return the part of ``name`` that the files of all splits have in common."""
    return _SPLIT_WORD.sub('', name.casefold())


def is_held_out(split: Split | None) -> bool:
    """Return whether the images of ``split`` must not be trained on."""
    return split in (Split.VAL, Split.TEST)
