_base_ = ['../ml_locnet/ml-locnet_vgg16_coco.py', '../_base_/heads/mist.py']

model = dict(head=_base_.head, encoder=dict(roi_extractor=dict(drop_block=0.3)))
