# WSDDN: stride 16, and Edge Boxes whose scores scale the region features.
_base_ = './baseline_vgg16.py'

model = dict(
    backbone=dict(dilate=False, frozen_stages=0),
    encoder=dict(proposal_score_gain=10),
    test_cfg=dict(nms_iou=0.4),
)
train_cfg = dict(phase_one_epochs=20)
optim_wrapper = dict(optimizer=dict(lr=1e-5))
param_scheduler = [dict(type='MultiStepLR', milestones=[10])]
