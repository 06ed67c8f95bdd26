# What OICR, PCL and MIST share: Selective Search, and five scales on the short side.
_base_ = './baseline_vgg16.py'

short_sides = [480, 576, 688, 864, 1200]

load = [
    dict(type='LoadImageFromFile'),
    dict(type='GenerateProposals', generator=dict(type='SelectiveSearch', max_boxes=2000)),
]
resizes = [dict(type='Resize', scale=(2000, side), keep_ratio=True) for side in short_sides]
train_pipeline = [
    *load,
    dict(type='RandomChoice', transforms=resizes),
    dict(type='RandomFlip', prob=0.5),
    _base_.pack,
]
test_pipeline = [*load, resizes[2], _base_.pack]
tta_pipeline = [*load, dict(type='TestTimeAug', transforms=[resizes, _base_.flips, [_base_.pack]])]

train_cfg = dict(mining_pipeline=test_pipeline)
train_loading = dict(dataset=dict(pipeline=train_pipeline))
test_loading = dict(dataset=dict(pipeline=test_pipeline))
