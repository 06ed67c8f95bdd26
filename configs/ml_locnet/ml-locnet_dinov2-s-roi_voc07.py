_base_ = ['../_base_/recipes/dinov2-s-roi.py', '../_base_/datasets/voc07.py']

train_dataloader = _base_.train_loading
test_dataloader = _base_.test_loading
