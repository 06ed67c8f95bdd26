head = dict(
    type='RefinementHead',
    selector=dict(type='DiverseSelector'),
    refiner=dict(
        min_iou=0.0,
        # Fast R-CNN's box loss.
        regression_weight=1.0,
        class_specific=True,
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=(0.1, 0.1, 0.2, 0.2)),
        smooth_l1_beta=1.0,
    ),
)
