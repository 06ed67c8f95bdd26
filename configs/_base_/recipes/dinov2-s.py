# The fast recipe: a frozen DINOv2-S whose features are computed once, and dense heads.
_base_ = '../default_runtime.py'

num_patches = 768
# Training multiplies num_patches until the objects are this wide. None keeps it as it is.
auto_resolution = dict(object_cells=6, max_patches=12288)

model = dict(
    type='MLLocNet',
    num_classes=20,
    # Blocks 8, 10 and 12.
    backbone=dict(
        type='TimmBackbone',
        model_name='vit_small_patch14_dinov2.lvd142m',
        out_indices=[7, 9, 11],
        frozen=True,
        dynamic_img_size=True,
        max_tile_patches=1100,
    ),
    int8=True,
    proposal_generator=dict(type='SlidingWindows'),
    neck=dict(
        type='ViewAdaptationNeck',
        views=[[1, 2], [0, 2]],
        out_channels=96,
        kernel_size=1,
        normalize=False,
        standardize=True,
        activation=False,
    ),
    region_dropout=dict(type='RegionDropout', keep_ratio=0.5),
    encoder=dict(type='RegionEncoder', roi_extractor=dict(type='BoxMeanPooler'), fc_channels=[128]),
    head=dict(type='WSDDNHead', background=True),
    view_head=dict(type='MLLocNetDenseHead'),
    crop_cells=900,
    test_cfg=dict(
        nms_iou=0.45,
        max_per_img=300,
        vote_iou=0.65,
        containment_penalty=0.5,
        score_thr=0.4,
    ),
)

train_cfg = dict(
    type='MultiViewCoTrainLoop',
    phase_one_epochs=1,
    round_epochs=[3, 1],
    miner=dict(
        type='MultiCueMiner',
        prompts=dict(type='CLIPPromptScorer'),
        grouper=dict(type='InstanceGrouper', layer=1, max_join_distance=0.3),
    ),
    images_per_class=60,
    consensus=dict(type='Consensus', average='scores', score_ratio=0.5, containment_penalty=1.0),
    # Not in phase one: shapes can go with classes, and it needs batches that mix the classes.
    view_batch_sampler=dict(type='SimilarShapeBatchSampler'),
)
optim_wrapper = dict(optimizer=dict(type='MLLocNetMuon', lr=6e-3, weight_decay=0.05))
default_hooks = dict(cache=dict(features=True), lr=dict(peaks=[0.3, 1.0, 0.25]))

load = dict(type='LoadImageFromFile')
resize = dict(type='ResizeToPatches', num_patches=num_patches)
pack = dict(type='PackTagInputs')
train_pipeline = [load, resize, pack]
test_pipeline = [load, resize, pack]
resizes = [resize, dict(type='ResizeToPatches', num_patches=2 * num_patches)]
flips = [dict(type='RandomFlip', prob=0.0), dict(type='RandomFlip', prob=1.0)]
tta_pipeline = [load, dict(type='TestTimeAug', transforms=[resizes, flips, [pack]])]

# A config merges these into its dataset's dataloaders.
train_loading = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(min_samples=600),
    dataset=dict(pipeline=train_pipeline),
)
test_loading = dict(num_workers=0, dataset=dict(pipeline=test_pipeline))
