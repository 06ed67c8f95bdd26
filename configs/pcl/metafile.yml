Collections:
  - Name: PCL
    Paper: 'PCL: Proposal Cluster Learning for Weakly Supervised Object Detection'
    README: configs/pcl/README.md

Models:
  - Name: pcl-ml-locnet_dinov2-s_voc07
    In Collection: PCL
    Config: configs/pcl/pcl-ml-locnet_dinov2-s_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: pcl-ml-locnet_r50_voc07
    In Collection: PCL
    Config: configs/pcl/pcl-ml-locnet_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: pcl-ml-locnet_vgg16_coco
    In Collection: PCL
    Config: configs/pcl/pcl-ml-locnet_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: pcl-ml-locnet_vgg16_voc07
    In Collection: PCL
    Config: configs/pcl/pcl-ml-locnet_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: pcl-ml-locnet_vgg16_voc12
    In Collection: PCL
    Config: configs/pcl/pcl-ml-locnet_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
  - Name: pcl_r50_voc07
    In Collection: PCL
    Config: configs/pcl/pcl_r50_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: pcl_vgg16_coco
    In Collection: PCL
    Config: configs/pcl/pcl_vgg16_coco.py
    Metadata: {Training Data: COCO}
  - Name: pcl_vgg16_voc07
    In Collection: PCL
    Config: configs/pcl/pcl_vgg16_voc07.py
    Metadata: {Training Data: VOC 2007}
  - Name: pcl_vgg16_voc12
    In Collection: PCL
    Config: configs/pcl/pcl_vgg16_voc12.py
    Metadata: {Training Data: VOC 2012}
