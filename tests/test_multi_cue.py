"""MultiCueMiner on synthetic images whose context predicts the tag as well as the object does."""

import zlib

import numpy as np
import pytest
import torch
from mmdet.registry import TASK_UTILS
from PIL import Image
from strategies import random_tensor
from torch.testing import assert_close

from mmllocnet import InputError
from mmllocnet.mining import MultiCueMiner, seeds
from mmllocnet.models import CLIPPromptScorer, text_prompts
from mmllocnet.ops import ScoredRegions

STRIDE, GRID_SHAPE = 6, (12, 18)
MATERIALS = dict(
    sea=(0, 0, 200), ship=(250, 250, 250), buoy=(250, 0, 0), grass=(0, 200, 0), cow=(90, 40, 0)
)
COLOURS = np.array(list(MATERIALS.values()), np.uint8)
EMBEDDINGS = random_tensor(len(MATERIALS), 32)
CONTEXTS = dict(ship='sea', cow='grass')
OPTIONS = dict(
    temperature=0.07, colour_weight=0.75, thresholds=[0.6], min_peak=0.58, neck_ratio=0.4
)
CUE_WEIGHTS = dict(phase_one=0, prompt=1.0, contrast=1.0, rarity=1.0, interiority=0.5)


@TASK_UTILS.register_module()
class FakePromptScorer:
    """Recognises the names in ``MATERIALS`` by their colour, and has one background prompt."""

    is_available = True

    def prepare(self, classes, device):
        self.classes = classes

    def score_patches(self, path):
        pixels = np.asarray(Image.open(path))[::STRIDE, ::STRIDE]
        logits = [10 * (pixels == MATERIALS.get(name, -1)).all(2) for name in self.classes]
        return torch.tensor(np.stack([*logits, np.full(GRID_SHAPE, 5)])).float()

    def release(self):
        pass


class ListSample(list):
    """An ``ImageSample`` of (scored regions, tags, ground-truth boxes)."""

    def __init__(self, images, classes):
        super().__init__(images)
        self.classes = classes

    def sample(self, images_per_class):
        return self

    def map_images(self, function, title=''):
        return (function(scored.image, tags) for scored, tags, _ in self)


def make_scored_regions(path, material_indices, noise=0.1, is_flipped=False):
    pixels = COLOURS[material_indices].repeat(STRIDE, 0).repeat(STRIDE, 1)
    Image.fromarray(pixels).save(path)
    tokens = EMBEDDINGS[torch.from_numpy(material_indices)]
    tokens = tokens + noise * random_tensor(*tokens.shape, seed=zlib.crc32(path.name.encode()))
    homography = np.diag([1 / STRIDE, 1 / STRIDE, 1])
    if is_flipped:
        tokens, homography[0] = tokens.flip(1), (-1 / STRIDE, 0, GRID_SHAPE[1])
    feats = [tokens.permute(2, 0, 1)]
    return ScoredRegions(None, None, pixels.shape[:2], feats, homography, str(path))


def make_images(directory, image_counts, distractor=None, is_flipped=False):
    """Images with two objects of one class or, with a ``distractor``, one object and that."""
    rng, names, images = np.random.default_rng(0), list(MATERIALS), []
    for label, (name, image_count) in enumerate(image_counts.items()):
        for index in range(image_count):
            material_indices, gt_boxes = np.full(GRID_SHAPE, names.index(CONTEXTS[name])), []
            for offset, material in ((0, name), (9, distractor or name)):
                x, y = offset + int(rng.integers(1, 5)), int(rng.integers(1, 8))
                material_indices[y : y + 3, x : x + 4] = names.index(material)
                if material == name:
                    gt_boxes.append([STRIDE * value for value in (x, y, x + 4, y + 3)])
            path = directory / f'{name}_{index}.png'
            scored = make_scored_regions(path, material_indices, is_flipped=is_flipped)
            images.append((scored, [label], gt_boxes))
    return ListSample(images, list(image_counts))


def fit_miner(images, has_prompts=False, **cue_weights):
    torch.manual_seed(0)
    prompts = dict(type='FakePromptScorer') if has_prompts else None
    miner = MultiCueMiner(prompts, {**CUE_WEIGHTS, **cue_weights}, **OPTIONS)
    miner.fit(images)
    return miner


def compute_seed_peaks(images, prompts=None, **cue_weights):
    """The peaks of the left and the right half of the first image's heatmap."""
    model = seeds.SeedModel(images, prompts, {**seeds.CUE_WEIGHTS, **CUE_WEIGHTS, **cue_weights})
    scored, tags, _ = images[0]
    heatmap = model.compute_heatmaps(scored.image, tags)[1].view(GRID_SHAPE)
    return [half.max().item() for half in heatmap.chunk(2, 1)]


def assert_finds_ground_truth(miner, images):
    for scored, tags, gt_boxes in images:
        instances = miner(scored, tags)
        # The tolerance is one pixel of a mask.
        np.testing.assert_allclose(sorted(instances.boxes.tolist()), gt_boxes, atol=2.01)
        assert instances.labels.tolist() == tags * len(gt_boxes)
        assert 0.5 < instances.scores.min() <= instances.scores.max() <= 1 + 1e-6


@pytest.mark.parametrize(
    'image_counts, is_flipped',
    [
        (dict(ship=4, cow=4), False),
        (dict(ship=4, cow=4), True),
        (dict(ship=4), False),
        (dict(ship=6, cow=1), False),
        (dict(ship=1), False),
    ],
    ids=['two classes', 'flipped', 'no negatives', 'a class with one image', 'one image'],
)
def test_each_instance_is_mined_without_its_context(tmp_path, image_counts, is_flipped):
    images = make_images(tmp_path, image_counts, is_flipped=is_flipped)
    assert_finds_ground_truth(fit_miner(images), images)


@pytest.mark.parametrize('has_negatives', [True, False])
def test_phase_one_selects_the_seed_only_if_some_image_lacks_the_tag(tmp_path, has_negatives):
    images = make_images(tmp_path, dict(ship=4, cow=4) if has_negatives else dict(ship=4), 'buoy')
    model = seeds.SeedModel(images, None, {**CUE_WEIGHTS, 'phase_one': 1.0})
    scored, tags, _ = images[0]
    # One region over the right half, where the buoy is.
    scored = scored._replace(
        boxes=torch.tensor([[[[54.0, 0, 108, 72]]]]), scores=torch.ones(1, 1, 2)
    )
    heatmap = model.compute_heatmaps(scored.image, tags, scored)[1]
    if has_negatives:
        left, right = (half.max() for half in heatmap.view(GRID_SHAPE).chunk(2, 1))
        assert right == 1 and left < 0.7
    else:
        assert_close(heatmap, model.compute_heatmaps(scored.image, tags)[1])


def test_contrast_alone_would_mine_the_context(tmp_path):
    images = make_images(tmp_path, dict(ship=4, cow=4))
    instances = fit_miner(images, rarity=0, interiority=0)(*images[0][:2])
    assert instances.boxes[0].tolist() == pytest.approx([0, 0, 108, 72])


def test_contrast_lowers_the_seed_heatmap_of_a_distractor_that_other_classes_have_too(tmp_path):
    images = make_images(tmp_path, dict(ship=4, cow=4), distractor='buoy')
    ship_peak, buoy_peak = compute_seed_peaks(images)
    assert ship_peak == 1 and buoy_peak < 0.8
    assert buoy_peak < compute_seed_peaks(images, contrast=0)[1] - 0.1


@pytest.mark.parametrize('name, named_index', [('ship', 0), ('buoy', 1)])
def test_the_class_name_decides_between_objects_that_always_co_occur(tmp_path, name, named_index):
    images = make_images(tmp_path, dict(ship=4), distractor='buoy')
    images.classes = [name]
    peaks = compute_seed_peaks(images, FakePromptScorer())
    assert peaks[named_index] == 1 and peaks[1 - named_index] < 0.8


def test_no_name_is_reported_as_a_prompt_if_that_cue_has_weight_0(tmp_path):
    images = make_images(tmp_path, dict(ship=2))
    assert fit_miner(images, has_prompts=True, prompt=0).prompted_classes == []


def test_unrecognised_class_names_change_nothing(tmp_path):
    images = make_images(tmp_path, dict(ship=3, cow=3))
    images.classes = ['class_3', 'defect B']
    miner, expected_miner = fit_miner(images, has_prompts=True), fit_miner(images)
    assert miner.prompted_classes == []
    for scored, tags, _ in images:
        assert_close(miner(scored, tags), expected_miner(scored, tags), atol=0, rtol=0)


def test_an_unrecognised_class_is_mined_beside_a_recognised_one(tmp_path):
    images = make_images(tmp_path, dict(ship=3, cow=3))
    images.classes = ['class_3', 'cow']
    miner = fit_miner(images, has_prompts=True)
    assert miner.prompted_classes == ['cow']
    assert_finds_ground_truth(miner, images)


def test_a_blank_image_gives_its_own_box_and_does_not_affect_the_others(tmp_path):
    images = make_images(tmp_path, dict(ship=4, cow=4))
    blank, untagged = (
        make_scored_regions(tmp_path / name, np.zeros(GRID_SHAPE, int), noise=0)
        for name in ('blank.png', 'untagged.png')
    )
    miner = fit_miner(ListSample([*images, (blank, [0], []), (untagged, [], [])], images.classes))
    assert_close(miner(blank, [0]).boxes, torch.tensor([[0.0, 0, 108, 72]]))
    assert len(miner(untagged, []).boxes) == 0
    assert_finds_ground_truth(miner, images)


def test_an_unknown_cue_is_refused():
    with pytest.raises(InputError, match="cue_weights has .'rarety'"):
        MultiCueMiner(cue_weights=dict(rarety=1))


def test_mining_continues_with_a_warning_if_clip_cannot_be_downloaded(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(text_prompts, 'print_log', lambda message, *_: messages.append(message))
    assert not CLIPPromptScorer(pretrained=False).is_available and not messages
    miner = MultiCueMiner(dict(type='mmdet.CLIPPromptScorer'), CUE_WEIGHTS, **OPTIONS)
    (message,) = messages
    assert f'cannot download {text_prompts.REPOSITORY}' in message
    assert 'train_cfg.miner.prompts.pretrained' in message
    images = make_images(tmp_path, dict(ship=2))
    miner.fit(images)
    assert miner.prompted_classes == []
    assert_finds_ground_truth(miner, images)


@pytest.mark.parametrize('missing_name', text_prompts.FILE_NAMES)
def test_an_incomplete_clip_directory_is_refused(tmp_path, missing_name):
    for name in set(text_prompts.FILE_NAMES) - {missing_name}:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=f'{missing_name}: no such file'):
        CLIPPromptScorer(pretrained=str(tmp_path))


def test_a_class_replaces_its_background_word_and_embeddings_are_cached(tmp_path, monkeypatch):
    words = ['sea lion', *text_prompts.BACKGROUNDS]
    word_embeddings = dict(zip(words, torch.eye(len(words))))
    monkeypatch.setattr(text_prompts, 'TEMPLATES', ('{}',))
    monkeypatch.setattr(
        text_prompts,
        'CLIPTextEncoder',
        lambda *_: lambda texts: torch.stack([word_embeddings[text] for text in texts]),
    )
    patches = torch.stack([word_embeddings[word] for word in ('tree', 'sea lion', 'sky')])[None]
    monkeypatch.setattr(CLIPPromptScorer, '_embed_patches', lambda *_: dict(embeddings=patches))
    for name in (*text_prompts.FILE_NAMES, 'image.png'):
        (tmp_path / name).write_text(name)

    for _ in range(2):
        scorer = CLIPPromptScorer(pretrained=str(tmp_path))
        scorer.prepare(['sea_lion', 'tree'], torch.device('cpu'))
        logits = scorer.score_patches(str(tmp_path / 'image.png'))[:, 0]
        assert logits[:2].tolist() == [[0, 100, 0], [100, 0, 0]]
        assert logits[2:].amax(0).tolist() == [0, 0, 100]
        # The second pass must not need an encoder.
        monkeypatch.setattr(text_prompts, 'CLIPTextEncoder', None)
        monkeypatch.setattr(CLIPPromptScorer, '_embed_patches', None)
