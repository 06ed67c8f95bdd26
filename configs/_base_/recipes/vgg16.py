# The paper's recipe: VGG16, Edge Boxes, five scales and flips.
_base_ = '../default_runtime.py'

long_sides = [480, 576, 688, 864, 1200]

encoder = dict(
    type='RegionEncoder',
    roi_extractor=dict(type='RoIMaxPooler', size=7),
    fc_channels=[4096, 4096],
    pretrained=True,
    dropout=0.5,
)
model = dict(
    type='MLLocNet',
    num_classes=20,
    # conv3_3, conv4_3 and conv5_3.
    backbone=dict(type='VGGBackbone', out_indices=[2, 3, 4], dilate=True, frozen_stages=2),
    neck=dict(
        type='ViewAdaptationNeck',
        views=[[0, 2], [1, 2], [2]],
        out_channels=[160, 160, 192],
        identity_init=True,
    ),
    region_dropout=dict(type='RegionDropout', keep_ratio=0.5),
    encoder=encoder,
    head=dict(type='WSDDNHead'),
    view_head=dict(
        type='MLLocNetRoIHead',
        encoder=encoder,
        head=dict(type='InstanceHead', foreground_iou=(0.5, 0.5), min_iou=0.1),
        sampler=dict(
            type='RegionSampler', num_proposals=120, num_jittered_boxes=8, min_weight=0.01
        ),
    ),
    test_cfg=dict(nms_iou=0.3, max_per_img=100, score_thr=0.5),
)

train_cfg = dict(
    type='MultiViewCoTrainLoop',
    phase_one_epochs=20,
    round_epochs=[4, 4, 4],
    miner=dict(type='HeatmapMiner', threshold=0.5),
    consensus=dict(type='Consensus', average='scores'),
)
optim_wrapper = dict(
    optimizer=dict(type='FusedAdamW', lr=1e-5, weight_decay=5e-4),
    # The heads and the view weights start from nothing; the rest is pretrained.
    paramwise_cfg=dict(custom_keys={'head': dict(lr_mult=10), 'log_alpha': dict(lr_mult=10)}),
)

load = [
    dict(type='LoadImageFromFile'),
    dict(type='GenerateProposals', generator=dict(type='EdgeBoxes', max_boxes=2000)),
]
resizes = [dict(type='Resize', scale=(side, side), keep_ratio=True) for side in long_sides]
pack = dict(type='PackTagInputs')
train_pipeline = [
    *load,
    dict(type='RandomChoice', transforms=resizes),
    dict(type='RandomFlip', prob=0.5),
    pack,
]
test_pipeline = [*load, resizes[2], pack]
flips = [dict(type='RandomFlip', prob=0.0), dict(type='RandomFlip', prob=1.0)]
tta_pipeline = [*load, dict(type='TestTimeAug', transforms=[resizes, flips, [pack]])]
train_cfg['mining_pipeline'] = test_pipeline

# A config merges these into its dataset's dataloaders.
train_loading = dict(batch_size=1, num_workers=2, dataset=dict(pipeline=train_pipeline))
test_loading = dict(num_workers=2, dataset=dict(pipeline=test_pipeline))
