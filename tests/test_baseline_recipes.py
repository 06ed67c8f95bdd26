"""The baselines' configs against their published VOC 2007 recipes."""

import pytest
import torch
from toy import REPO, make_toy_config

from mmllocnet import load_config, train
from mmllocnet.engine.checkpoints import read_checkpoint

TRAINVAL_IMAGE_COUNT = 5011
FIVE_SCALES = [480, 576, 688, 864, 1200]


def load_baseline(name, variant='vgg16_voc07'):
    return load_config(REPO / f'configs/{name}/{name}_{variant}.py')


@pytest.mark.parametrize(
    'name, batch_size, step_count, rates_by_step',
    [
        ('wsddn', 1, 100_220, {0: 1e-5, 50_000: 1e-5, 50_200: 1e-6}),
        ('oicr', 2, 70_000, {0: 1e-3, 39_800: 1e-3, 40_200: 1e-4}),
        ('pcl', 2, 50_000, {0: 1e-3, 39_800: 1e-3, 40_200: 1e-4}),
        ('mist', 8, 30_000, {0: 0.01 / 3, 250: 0.01, 19_800: 0.01, 20_200: 1e-3, 27_000: 1e-4}),
    ],
)
def test_the_sgd_schedule_is_the_published_one(name, batch_size, step_count, rates_by_step):
    cfg = load_baseline(name)
    wrapper, steps_per_epoch = cfg.optim_wrapper, TRAINVAL_IMAGE_COUNT / batch_size
    assert wrapper.optimizer.type == 'SGD' and not cfg.train_cfg.round_epochs
    assert cfg.train_dataloader.batch_size * wrapper.get('accumulative_counts', 1) == batch_size
    assert cfg.train_cfg.phase_one_epochs * steps_per_epoch == pytest.approx(step_count, rel=0.01)
    *warmups, decay = cfg.param_scheduler
    for step, expected in rates_by_step.items():
        epoch = step / steps_per_epoch
        rate = wrapper.optimizer.lr * 0.1 ** sum(epoch >= x for x in decay.milestones)
        rate *= next((x.start_factor for x in warmups if step * batch_size < x.end), 1)
        assert rate == pytest.approx(expected)


@pytest.mark.parametrize('variant', ['vgg16_voc07', 'vgg16_coco', 'r50_voc07'])
@pytest.mark.parametrize(
    'name, generator, gain, scales',
    [
        ('wsddn', 'EdgeBoxes', 10, [(x, x) for x in FIVE_SCALES]),
        ('pcl', 'SelectiveSearch', 0, [(2000, x) for x in FIVE_SCALES]),
        ('mist', 'SelectiveSearch', 0, [(2000, x) for x in (*FIVE_SCALES, 1000)]),
    ],
)
def test_every_pipeline_has_the_published_proposals_and_scales(
    variant, name, generator, gain, scales
):
    cfg = load_baseline(name, variant)
    training, testing = cfg.train_dataloader.dataset.pipeline, cfg.test_dataloader.dataset.pipeline
    for pipeline in (training, testing, cfg.tta_pipeline, cfg.train_cfg.mining_pipeline):
        assert pipeline[1].generator.type == generator
    for resizes in (training[2].transforms, cfg.tta_pipeline[2].transforms[0]):
        assert [x.scale for x in resizes] == scales
    assert cfg.model.encoder.get('proposal_score_gain', 0) == gain


def test_a_run_with_mist_s_schedulers_resumes_to_the_same_weights(squares_dataset, tmp_path):
    def make_config(name):
        options = dict(train_cfg__round_epochs=[], train_cfg__phase_one_epochs=3)
        cfg = make_toy_config(squares_dataset, tmp_path / name, **options)
        cfg.train_dataloader.update(sampler=dict(min_samples=0), dataset=dict(indices=4))
        cfg.test_dataloader.dataset.indices = 1
        cfg.param_scheduler = load_baseline('mist').param_scheduler
        cfg.param_scheduler[0].end, cfg.param_scheduler[1].milestones = 4, [1, 2]
        return cfg

    train(make_config('whole'))
    train(make_config('resumed'), resume=str(tmp_path / 'whole/epoch_1.pth'))
    whole, resumed = (read_checkpoint(tmp_path / x / 'epoch_3.pth') for x in ('whole', 'resumed'))
    torch.testing.assert_close(dict(resumed['state_dict']), dict(whole['state_dict']))
    assert resumed['optimizer']['param_groups'][0]['lr'] == pytest.approx(1e-2 * 0.1**2)
