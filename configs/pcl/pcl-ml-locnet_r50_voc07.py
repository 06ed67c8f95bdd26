_base_ = ['../ml_locnet/ml-locnet_r50_voc07.py', '../_base_/heads/pcl.py']

model = dict(head=_base_.head)
