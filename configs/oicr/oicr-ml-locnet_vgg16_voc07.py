_base_ = ['../ml_locnet/ml-locnet_vgg16_voc07.py', '../_base_/heads/oicr.py']

model = dict(head=_base_.head)
