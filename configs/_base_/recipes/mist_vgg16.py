# MIST. On VOC 2007, this is 30,000 steps of eight images, of which 200 are warm-up, with the
# decays after 20,000 and 27,000.
_base_ = ['./refinement_vgg16.py', '../heads/mist.py']

model = dict(
    encoder=dict(roi_extractor=dict(drop_block=0.3)),
    head=dict(_base_.head, init_cfg=dict(std=0.001)),
)
train_cfg = dict(phase_one_epochs=48)
optim_wrapper = dict(optimizer=dict(lr=0.01, weight_decay=1e-4), accumulative_counts=8)
warmup = dict(type='LinearLR', start_factor=1 / 3, by_epoch=False, end=200 * 8)
param_scheduler = [warmup, dict(type='MultiStepLR', milestones=[32, 43])]

# A sixth scale.
resizes = [*_base_.resizes, dict(type='Resize', scale=(2000, 1000), keep_ratio=True)]
_base_.train_loading.dataset.pipeline[2].transforms = resizes
_base_.tta_pipeline[2].transforms[0] = resizes
