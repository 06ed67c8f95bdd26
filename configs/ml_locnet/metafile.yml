Collections:
  - Name: ML-LocNet
    Paper: 'ML-LocNet: Improving Object Localization with Multi-view Learning Network'
    README: configs/ml_locnet/README.md

Models:
  - Name: ml-locnet_dinov2-b_custom
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-b_custom.py
    Metadata: {Training Data: Custom}
  - Name: ml-locnet_dinov2-b_voc07-train
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-b_voc07-train.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_dinov2-s-roi_custom
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s-roi_custom.py
    Metadata: {Training Data: Custom}
  - Name: ml-locnet_dinov2-s-roi_voc07
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s-roi_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_dinov2-s_coco
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_coco.py
    Metadata: {Training Data: COCO}
  - Name: ml-locnet_dinov2-s_custom
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_custom.py
    Metadata: {Training Data: Custom}
  - Name: ml-locnet_dinov2-s_voc07-small
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_voc07-small.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_dinov2-s_voc07-train
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_voc07-train.py
    Metadata: {Training Data: VOC 2007}
    Results:
      - Task: Weakly Supervised Object Localization
        Dataset: VOC 2007 train
        Metrics: {CorLoc: 77.6}
      - Task: Weakly Supervised Object Detection
        Dataset: VOC 2007 val (first 1000)
        Metrics: {mAP: 61.2}
  - Name: ml-locnet_dinov2-s_voc07
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_dinov2-s_voc12
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_dinov2-s_voc12.py
    Metadata: {Training Data: VOC 2012}
  - Name: ml-locnet_r50_coco
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_r50_coco.py
    Metadata: {Training Data: COCO}
  - Name: ml-locnet_r50_voc07
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_r50_voc12
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_r50_voc12.py
    Metadata: {Training Data: VOC 2012}
  - Name: ml-locnet_vgg16_coco
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: ml-locnet_vgg16_voc07-reduced
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_vgg16_voc07-reduced.py
    Metadata: {Training Data: VOC 2007}
    Results:
      - Task: Weakly Supervised Object Localization
        Dataset: VOC 2007 train (600, 5 classes)
        Metrics: {CorLoc: 43.6}
      - Task: Weakly Supervised Object Detection
        Dataset: VOC 2007 val (200, 5 classes)
        Metrics: {mAP: 26.5}
  - Name: ml-locnet_vgg16_voc07
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: ml-locnet_vgg16_voc12
    In Collection: ML-LocNet
    Config: configs/ml_locnet/ml-locnet_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
