_base_ = '../ml_locnet/ml-locnet_vgg16_voc07.py'

model = dict(
    head=dict(
        type='RefinementHead',
        selector=dict(type='ClusterSelector'),
        refiner=dict(cluster_loss=True),
    )
)
