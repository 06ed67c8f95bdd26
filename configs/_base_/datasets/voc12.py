# The boxes of VOC 2012's test split are not public, so this trains on train and tests on val.
data_root = 'data/VOCdevkit'

train_dataloader = dict(
    sampler=dict(type='RepeatingSampler'),
    dataset=dict(type='VOCTagDataset', data_root=data_root, year=2012, splits=['train']),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='VOCTagDataset', data_root=data_root, year=2012, splits=['val'], test_mode=True
    ),
)
test_evaluator = dict(type='VOCAPMetric', eleven_points=False)
