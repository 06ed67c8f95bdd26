Collections:
  - Name: MIST
    Paper: 'Instance-aware, Context-focused, and Memory-efficient Weakly Supervised Object Detection'
    README: configs/mist/README.md

Models:
  - Name: mist-ml-locnet_dinov2-s_voc07
    In Collection: MIST
    Config: configs/mist/mist-ml-locnet_dinov2-s_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: mist-ml-locnet_r50_voc07
    In Collection: MIST
    Config: configs/mist/mist-ml-locnet_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: mist-ml-locnet_vgg16_coco
    In Collection: MIST
    Config: configs/mist/mist-ml-locnet_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: mist-ml-locnet_vgg16_voc07
    In Collection: MIST
    Config: configs/mist/mist-ml-locnet_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: mist-ml-locnet_vgg16_voc12
    In Collection: MIST
    Config: configs/mist/mist-ml-locnet_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
  - Name: mist_r50_voc07
    In Collection: MIST
    Config: configs/mist/mist_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: mist_vgg16_coco
    In Collection: MIST
    Config: configs/mist/mist_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: mist_vgg16_voc07
    In Collection: MIST
    Config: configs/mist/mist_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: mist_vgg16_voc12
    In Collection: MIST
    Config: configs/mist/mist_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
