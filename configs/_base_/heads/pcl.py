head = dict(
    type='RefinementHead', selector=dict(type='ClusterSelector'), refiner=dict(cluster_loss=True)
)
