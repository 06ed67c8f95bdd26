Collections:
  - Name: OICR
    Paper: 'Multiple Instance Detection Network with Online Instance Classifier Refinement'
    README: configs/oicr/README.md

Models:
  - Name: oicr-ml-locnet_dinov2-s_voc07
    In Collection: OICR
    Config: configs/oicr/oicr-ml-locnet_dinov2-s_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: oicr-ml-locnet_r50_voc07
    In Collection: OICR
    Config: configs/oicr/oicr-ml-locnet_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: oicr-ml-locnet_vgg16_coco
    In Collection: OICR
    Config: configs/oicr/oicr-ml-locnet_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: oicr-ml-locnet_vgg16_voc07
    In Collection: OICR
    Config: configs/oicr/oicr-ml-locnet_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: oicr-ml-locnet_vgg16_voc12
    In Collection: OICR
    Config: configs/oicr/oicr-ml-locnet_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
  - Name: oicr_r50_voc07
    In Collection: OICR
    Config: configs/oicr/oicr_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: oicr_vgg16_coco
    In Collection: OICR
    Config: configs/oicr/oicr_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: oicr_vgg16_voc07
    In Collection: OICR
    Config: configs/oicr/oicr_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: oicr_vgg16_voc12
    In Collection: OICR
    Config: configs/oicr/oicr_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
