_base_ = './ml-locnet_dinov2-s_voc07.py'

train_dataloader = dict(dataset=dict(splits=['train']))
test_dataloader = dict(dataset=dict(splits=['val']))
