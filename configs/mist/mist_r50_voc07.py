_base_ = ['./mist_vgg16_voc07.py', '../_base_/backbones/resnet50.py']

model = _base_.resnet50
