# A stock Faster R-CNN, trained on the boxes that ML-LocNet found. It needs the compiled mmcv:
#     mim train mmdet configs/retrain/faster-rcnn_r50_fpn_voc07-localizations.py
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmllocnet'])

data_root = 'data/VOCdevkit'
localizations = 'work_dirs/ml-locnet_dinov2-s_voc07/localizations.json'
classes = __import__('mmllocnet').datasets.readers.VOC_CLASSES

model = dict(roi_head=dict(bbox_head=dict(num_classes=len(classes))))
train_dataloader = dict(
    dataset=dict(
        data_root=None,
        ann_file=localizations,
        data_prefix=dict(img=data_root),
        metainfo=dict(classes=classes),
    )
)
val_dataloader = dict(
    dataset=dict(
        type='VOCDataset',
        data_root=data_root,
        ann_file='VOC2007/ImageSets/Main/test.txt',
        data_prefix=dict(_delete_=True, sub_data_root='VOC2007'),
    )
)
# The detector learns box edges from the localizations, whereas VOCDataset gives last pixels.
val_evaluator = dict(_delete_=True, type='VOCAPMetric', inclusive_predictions=False)
test_dataloader, test_evaluator = val_dataloader, val_evaluator
