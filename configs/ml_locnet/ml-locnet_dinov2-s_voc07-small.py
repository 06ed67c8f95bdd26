# The fast recipe, unchanged, on 200 images of three classes.
_base_ = './ml-locnet_dinov2-s_voc07-train.py'

classes = ('bicycle', 'bird', 'dog')
subset = dict(metainfo=dict(classes=classes), filter_cfg=dict(filter_empty_gt=True))

model = dict(num_classes=len(classes))
train_dataloader = dict(dataset=dict(indices=200, **subset))
test_dataloader = dict(dataset=subset)
