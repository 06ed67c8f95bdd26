# The paper's recipe on ResNet-50.
_base_ = ['./vgg16.py', '../backbones/resnet50.py']

model = dict(
    backbone=_base_.resnet50.backbone,
    neck=dict(out_channels=128, identity_init=False),
    encoder=_base_.resnet50.encoder,
    view_head=dict(encoder=_base_.resnet50.encoder),
)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(neck=dict(lr_mult=10), encoder=dict(lr_mult=10)))
)
