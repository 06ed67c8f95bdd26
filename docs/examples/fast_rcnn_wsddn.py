# mmdet's Fast R-CNN with three of our modules: the neck, region dropout and the WSDDN head.
_base_ = 'mmdet::fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmllocnet'])

model = dict(
    neck=dict(
        _delete_=True,
        type='ViewAdaptationNeck',
        in_channels=[256, 512, 1024, 2048],
        views=[[1], [2], [3]],
        out_channels=64,
    ),
    roi_head=dict(
        _delete_=True,
        type='MILRoIHead',
        in_channels=64,
        featmap_strides=[8, 16, 32],
        num_classes=80,
        region_dropout=dict(type='RegionDropout', keep_ratio=0.5),
        encoder=dict(
            type='RegionEncoder', roi_extractor=dict(type='RoIMaxPooler'), fc_channels=[1024]
        ),
        head=dict(type='WSDDNHead'),
    ),
    # An image's scores for a class sum to 1 at most, so mmdet's 0.05 would hide most boxes.
    test_cfg=dict(rcnn=dict(score_thr=0.0)),
)
