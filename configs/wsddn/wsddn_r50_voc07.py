_base_ = ['./wsddn_vgg16_voc07.py', '../_base_/backbones/resnet50.py']

model = _base_.resnet50
# The rate for pretrained layers is too low for new ones.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(mil_branch=dict(lr_mult=10))))
