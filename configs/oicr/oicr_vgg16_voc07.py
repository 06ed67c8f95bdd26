_base_ = ['../_base_/recipes/oicr_vgg16.py', '../_base_/datasets/voc07.py']

train_dataloader = _base_.train_loading
test_dataloader = _base_.test_loading
