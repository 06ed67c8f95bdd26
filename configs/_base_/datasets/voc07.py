data_root = 'data/VOCdevkit'

train_dataloader = dict(
    sampler=dict(type='RepeatingSampler'),
    dataset=dict(type='VOCTagDataset', data_root=data_root, year=2007, splits=['train', 'val']),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='VOCTagDataset', data_root=data_root, year=2007, splits=['test'], test_mode=True
    ),
)
test_evaluator = dict(type='VOCAPMetric')
