# OICR. On VOC 2007, this is 70,000 steps of two images, with the decay after 40,000.
_base_ = ['./refinement_vgg16.py', '../heads/oicr.py']

model = dict(head=_base_.head)
train_cfg = dict(phase_one_epochs=28)
optim_wrapper = dict(accumulative_counts=2)
param_scheduler = [dict(type='MultiStepLR', milestones=[16])]
