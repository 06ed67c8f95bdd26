# It has no pretrained FC layers, so the encoder's are initialised randomly.
resnet50 = dict(
    backbone=dict(
        _delete_=True,
        type='TimmBackbone',
        model_name='resnet50.a1_in1k',
        out_indices=[2, 3, 4],
        output_stride=16,
        frozen=['conv1', 'bn1', 'layer1'],
    ),
    encoder=dict(fc_channels=[2048, 2048], pretrained=False),
)
