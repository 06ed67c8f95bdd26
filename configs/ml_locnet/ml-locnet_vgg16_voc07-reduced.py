# The paper's recipe, cut down to run on two CPU cores: 600 images of five classes, frozen
# convolutions, fc6 and fc7, stride 16, one scale, and 300 Edge Boxes.
_base_ = './ml-locnet_vgg16_voc07.py'

classes = ('aeroplane', 'bicycle', 'car', 'dog', 'horse')

model = dict(
    num_classes=len(classes),
    backbone=dict(dilate=False, frozen_stages=5),
    encoder=dict(frozen_fcs=2),
    # A frozen fc6 hardly sees where an object ends, and three trainable ones cost too much here.
    view_head=dict(
        encoder=dict(fc_channels=[512], pretrained=False, dropout=0.0),
        sampler=dict(num_proposals=56, num_jittered_boxes=8, min_weight=0.05),
    ),
    test_cfg=dict(vote_iou=0.5),
)

pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='GenerateProposals', generator=dict(type='EdgeBoxes', max_boxes=300)),
    dict(type='Resize', scale=(480, 480), keep_ratio=True),
    dict(type='PackTagInputs'),
]
subset = dict(
    metainfo=dict(classes=classes), filter_cfg=dict(filter_empty_gt=True), pipeline=pipeline
)
train_dataloader = dict(
    batch_size=4, num_workers=0, dataset=dict(splits=['train'], indices=600, **subset)
)
test_dataloader = dict(num_workers=0, dataset=dict(splits=['val'], indices=200, **subset))

train_cfg = dict(
    phase_one_epochs=2,
    round_epochs=[3, 1],
    # After so short a phase one, peaks lie on parts, and the paper's 0.5 cuts objects short.
    miner=dict(threshold=0.3),
    mining_pipeline=pipeline,
)
optim_wrapper = dict(
    optimizer=dict(lr=3e-5), paramwise_cfg=dict(custom_keys=dict(view_branches=dict(lr_mult=10)))
)
default_hooks = dict(cache=dict(features=True), logger=dict(interval=50))
