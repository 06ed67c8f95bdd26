# The RoI recipe on your own folder, given with --data-root. The classes come from the data.
_base_ = ['../_base_/recipes/dinov2-s-roi.py', '../_base_/datasets/custom.py']

train_dataloader = _base_.train_loading
test_dataloader = _base_.test_loading
