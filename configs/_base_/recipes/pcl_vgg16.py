# PCL. On VOC 2007, this is 50,000 steps of two images, with the decay after 40,000.
_base_ = ['./refinement_vgg16.py', '../heads/pcl.py']

model = dict(head=_base_.head)
train_cfg = dict(phase_one_epochs=20)
optim_wrapper = dict(accumulative_counts=2)
param_scheduler = [dict(type='MultiStepLR', milestones=[16])]
