_base_ = ['../_base_/recipes/pcl_vgg16.py', '../_base_/datasets/coco.py']

train_dataloader = _base_.train_loading
test_dataloader = _base_.test_loading
train_dataloader['dataset']['filter_cfg'] = dict(filter_empty_gt=True)
model = dict(num_classes=80)

# The number of epochs is MIST's on COCO.
train_cfg = dict(phase_one_epochs=9)
param_scheduler = [dict(type='MultiStepLR', milestones=[6, 8])]
