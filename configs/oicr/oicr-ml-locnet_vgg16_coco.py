_base_ = ['../ml_locnet/ml-locnet_vgg16_coco.py', '../_base_/heads/oicr.py']

model = dict(head=_base_.head)
