# The RoI recipe: DINOv2-S with proposals, mining from phase one's scores, and RoI heads.
_base_ = './dinov2-s.py'

auto_resolution = None

model = dict(
    backbone=dict(max_tile_patches=None),
    proposal_generator=dict(type='MergeTree', layers=[1, 2]),
    neck=dict(
        views=[[0, 2], [1, 2], [2]],
        out_channels=128,
        standardize=False,
        activation=True,
        dropout=0.2,
    ),
    encoder=dict(fc_channels=[256]),
    view_head=dict(
        type='MLLocNetRoIHead',
        encoder=dict(
            type='RegionEncoder',
            roi_extractor=dict(type='BoxMeanPooler', grid=3, context_ratio=0.2),
            fc_channels=[512],
        ),
        head=dict(
            type='InstanceHead',
            foreground_iou=(0.35, 0.9),
            min_iou=0.0,
            regression_weight=2.0,
            regression_iou=0.35,
        ),
        sampler=dict(type='RegionSampler', num_proposals=64, num_jittered_boxes=24),
    ),
    flip_prob=0.5,
    crop_cells=None,
    test_cfg=dict(
        nms_iou=0.4,
        nms_pre=600,
        max_per_img=100,
        vote_iou=0.6,
        rescore_topk=150,
        area_exponent=0.04,
        score_thr=0.5,
    ),
)

train_cfg = dict(
    phase_one_epochs=2,
    miner=dict(_delete_=True, type='AffinityMiner', grouper=dict(type='InstanceGrouper', layer=1)),
    images_per_class=100,
    consensus=dict(containment_penalty=None),
)
optim_wrapper = dict(optimizer=dict(type='FusedAdamW', lr=2e-3))
default_hooks = dict(lr=dict(peaks=[0.5, 1.0, 0.5]))
train_loading = dict(batch_size=8, sampler=dict(min_samples=1000))
