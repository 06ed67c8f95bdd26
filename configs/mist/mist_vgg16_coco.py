_base_ = ['../_base_/recipes/mist_vgg16.py', '../_base_/datasets/coco.py']

train_dataloader = _base_.train_loading
test_dataloader = _base_.test_loading
train_dataloader['dataset']['filter_cfg'] = dict(filter_empty_gt=True)
model = dict(num_classes=80)

# About 130,000 steps, with the decays after 90,000 and 120,000.
train_cfg = dict(phase_one_epochs=9)
param_scheduler = [dict(_base_.warmup, end=500 * 8), dict(type='MultiStepLR', milestones=[6, 8])]
