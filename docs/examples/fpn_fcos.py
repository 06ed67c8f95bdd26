# An FPN before the views, and mmdet's FCOS as each view's head. Its NMS needs the compiled mmcv.
_base_ = (
    __import__('mmllocnet').__path__[0] + '/.mim/configs/ml_locnet/ml-locnet_dinov2-s_custom.py'
)

model = dict(
    neck=[
        dict(type='FPN', out_channels=64, num_outs=3),
        dict(type='ViewAdaptationNeck', out_channels=64, kernel_size=1),
    ],
    view_head=dict(
        _delete_=True,
        type='FCOSHead',
        feat_channels=64,
        stacked_convs=2,
        regress_ranges=[(-1, 1e8)],
        norm_on_bbox=True,
        loss_bbox=dict(type='GIoULoss'),
        test_cfg=dict(score_thr=0.01, nms=dict(type='nms', iou_threshold=0.6), max_per_img=100),
    ),
)
