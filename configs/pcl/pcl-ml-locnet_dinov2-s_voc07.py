_base_ = ['../ml_locnet/ml-locnet_dinov2-s-roi_voc07.py', '../_base_/heads/pcl.py']

model = dict(head=_base_.head)
