# What the baselines share: one view, all regions, no phase two, and SGD.
_base_ = './vgg16.py'

model = dict(
    neck=None,
    region_dropout=None,
    view_head=None,
    head=dict(init_cfg=dict(type='Normal', layer='Linear', std=0.01)),
)
train_cfg = dict(round_epochs=[])
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type='SGD', lr=1e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0),
)
train_loading = dict(dataset=dict(difficult_tags=False))
