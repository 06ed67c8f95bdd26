# The reduced VGG16 recipe, on the proposals that OICR, PCL and MIST were made for.
_base_ = '../configs/ml_locnet/ml-locnet_vgg16_voc07-reduced.py'

# Refiners help each other through a layer that they share, so one that learns follows fc7.
model = dict(encoder=dict(fc_channels=[4096, 4096, 512]))

pipeline = _base_.pipeline
search = dict(type='SelectiveSearch', max_boxes=150, min_side=24)
pipeline[1] = dict(type='GenerateProposals', generator=search, long_side=200)
train_dataloader = dict(dataset=dict(pipeline=pipeline))
test_dataloader = dict(dataset=dict(pipeline=pipeline))

train_cfg = dict(round_epochs=[2, 1], mining_pipeline=pipeline)
default_hooks = dict(lr=dict(peaks=[3.0, 1.0]))
