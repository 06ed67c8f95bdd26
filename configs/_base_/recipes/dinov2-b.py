# The large recipe: the fast one on DINOv2-B, with wider views.
_base_ = './dinov2-s.py'

model = dict(
    backbone=dict(model_name='vit_base_patch14_dinov2.lvd142m'),
    neck=dict(out_channels=128),
)
