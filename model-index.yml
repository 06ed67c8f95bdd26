Import:
  - configs/ml_locnet/metafile.yml
  - configs/wsddn/metafile.yml
  - configs/oicr/metafile.yml
  - configs/pcl/metafile.yml
  - configs/mist/metafile.yml
