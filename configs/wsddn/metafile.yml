Collections:
  - Name: WSDDN
    Paper: 'Weakly Supervised Deep Detection Networks'
    README: configs/wsddn/README.md

Models:
  - Name: wsddn_r50_voc07
    In Collection: WSDDN
    Config: configs/wsddn/wsddn_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: wsddn_vgg16_coco
    In Collection: WSDDN
    Config: configs/wsddn/wsddn_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: wsddn_vgg16_voc07
    In Collection: WSDDN
    Config: configs/wsddn/wsddn_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: wsddn_vgg16_voc12
    In Collection: WSDDN
    Config: configs/wsddn/wsddn_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
