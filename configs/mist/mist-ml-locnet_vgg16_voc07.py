_base_ = '../ml_locnet/ml-locnet_vgg16_voc07.py'

model = dict(
    encoder=dict(pooler=dict(drop_block=0.3)),
    head=dict(
        type='RefinementHead',
        selector=dict(type='DiverseSelector'),
        refiner=dict(min_iou=0.0, regression_weight=1.0, class_specific=True),
    ),
)
