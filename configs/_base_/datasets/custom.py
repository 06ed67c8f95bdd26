data_root = 'data/my_photos'

train_dataloader = dict(
    sampler=dict(type='RepeatingSampler'),
    dataset=dict(type='FolderTagDataset', data_root=data_root),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='FolderTagDataset', data_root=data_root, held_out=True, test_mode=True),
)
test_evaluator = dict(type='VOCAPMetric')
