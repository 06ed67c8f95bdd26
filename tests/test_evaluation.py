import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets import VOCDataset
from mmdet.evaluation import eval_map

from mmllocnet.evaluation import CorLocMetric, GroundTruth, VOCAPMetric, average_precision, corloc


def make_random_images(seed, count=30, classes=3):
    rng, predictions, ground_truths = np.random.default_rng(seed), [], []
    for _ in range(count):
        corners = rng.uniform(0, 60, (rng.integers(5), 2))
        boxes = np.hstack([corners, corners + rng.uniform(15, 40, corners.shape)]).astype('f')
        labels = rng.integers(classes, size=len(boxes))
        ground_truths.append(GroundTruth(boxes, labels, rng.random(len(boxes)) < 0.2))
        near = np.tile(boxes, (3, 1)) + rng.normal(0, 3, (3 * len(boxes), 4)).astype('f')
        pred_labels = np.where(rng.random(len(near)) < 0.8, np.tile(labels, 3), 0)
        predictions.append((near, pred_labels, rng.random(len(near)).astype('f')))
    return predictions, ground_truths


@pytest.mark.parametrize('seed, eleven_points', [(0, True), (1, True), (2, False)])
def test_ap_equals_mmdet_s(seed, eleven_points):
    predictions, ground_truths = make_random_images(seed)
    detections = [[np.c_[b, s][labels == c] for c in range(3)] for b, labels, s in predictions]
    annotations = [
        dict(
            bboxes=b[~difficult],
            labels=labels[~difficult],
            bboxes_ignore=b[difficult],
            labels_ignore=labels[difficult],
        )
        for b, labels, difficult in ground_truths
    ]
    mode = '11points' if eleven_points else 'area'
    _, expected = eval_map(detections, annotations, eval_mode=mode, logger='silent', nproc=1)
    values = average_precision(predictions, ground_truths, 3, eleven_points=eleven_points)
    assert values == pytest.approx([x['ap'] for x in expected], abs=1e-6)


def test_corloc_judges_the_top_box_of_each_tagged_class():
    box, half, far = [0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]

    def make_image(gt_labels, difficult, *detections):
        boxes, labels, scores = zip(*detections)
        gt = GroundTruth(
            np.array([box] * len(gt_labels), 'f'), np.array(gt_labels), np.array(difficult)
        )
        return (np.array(boxes, 'f'), np.array(labels), np.array(scores)), gt

    predictions, ground_truths = zip(
        make_image([0], [False], (box, 0, 0.1), (far, 1, 0.9)),
        make_image([0], [True], (box, 0, 0.1), (far, 0, 0.2)),
        make_image([0, 1], [False, False], (half, 0, 0.5)),
        make_image([1], [False], (box, 1, 0.5)),
    )
    assert corloc(predictions, ground_truths, 3) == pytest.approx(
        [1 / 3, 1 / 2, np.nan], nan_ok=True
    )
    assert corloc(predictions, ground_truths, 3, skip_difficult=True)[0] == pytest.approx(1 / 2)


@pytest.mark.parametrize('inclusive, expected', [(False, 0), (True, 100)])
def test_the_metric_reads_a_stock_detector_s_output(inclusive, expected):
    metric = CorLocMetric(inclusive_corners=inclusive)
    metric.dataset_meta = dict(classes=('cat', 'dog'))
    label = torch.tensor([1])
    sample = dict(
        pred_instances=dict(
            bboxes=torch.tensor([[0.0, 0, 9, 4]]), labels=label, scores=torch.ones(1)
        ),
        gt_instances=dict(bboxes=torch.tensor([[0.0, 0, 9, 8]]), labels=label),
    )
    metric.process(None, [sample])
    assert metric.evaluate(1) == {'voc/CorLoc': expected, 'voc/CorLoc.dog': expected}


@given(st.integers(0, 10**6))
def test_ground_truth_in_any_order_scores_one_as_predictions(seed):
    _, ground_truths = make_random_images(seed, count=3, classes=2)
    ground_truths = [gt._replace(difficult=gt.difficult & False) for gt in ground_truths]
    predictions = [(b[::-1], labels[::-1], np.ones(len(b))) for b, labels, _ in ground_truths]
    labels = np.concatenate([gt.labels for gt in ground_truths])
    expected = [1 if label in labels else np.nan for label in range(2)]
    for compute_metric in (corloc, average_precision):
        values = compute_metric(predictions, ground_truths, 2, iou_thr=0.99)
        assert values == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize('metric_class', [CorLocMetric, VOCAPMetric])
@pytest.mark.parametrize('directory', ['VOC2007', 'custom'])
@pytest.mark.parametrize(
    'fields, options, exact_box',
    [
        (['pred_instances'], {}, [0, 0, 1, 1]),
        (['pred_instances'], dict(inclusive_corners=True), [0, 0, 1, 1]),
        (['pred_instances'], dict(inclusive_predictions=False), [0, 0, 2, 2]),
        (['pred_instances', 'top_instances'], {}, [0, 0, 2, 2]),
    ],
)
def test_voc_dataset_corners_are_recognised(metric_class, directory, fields, options, exact_box):
    dataset = VOCDataset(data_prefix=dict(sub_data_root=directory), lazy_init=True)
    metric = metric_class(iou_thr=0.99, **options)
    metric.dataset_meta = dataset.metainfo
    labels, scores = torch.tensor([0]), torch.ones(1)
    gt_instances = dict(bboxes=torch.tensor([[0.0, 0, 1, 1]]), labels=labels)
    values = []
    for box in (exact_box, np.add(exact_box, [0, 0, 1, 1]).tolist()):
        pred_instances = dict(bboxes=torch.tensor([box]).float(), labels=labels, scores=scores)
        metric.process(
            None, [dict.fromkeys(fields, pred_instances) | dict(gt_instances=gt_instances)]
        )
        values.append(metric.evaluate(1)[f'voc/{metric.mean_name}'])
    assert values == [100, 0]


def test_an_inclusive_box_of_one_pixel_has_an_area():
    metric = VOCAPMetric()
    metric.dataset_meta = VOCDataset(
        data_prefix=dict(sub_data_root='VOC2007'), lazy_init=True
    ).metainfo
    instances = dict(bboxes=torch.ones(1, 4), labels=torch.tensor([0]), scores=torch.ones(1))
    metric.process(None, [dict(gt_instances=instances, pred_instances=instances)])
    assert metric.evaluate(1)['voc/mAP'] == 100
