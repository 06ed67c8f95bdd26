custom_imports = dict(imports=['mmllocnet'])
default_scope = 'mmdet'

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=100),
    # Two are kept, because MMEngine deletes the oldest before it writes the next.
    checkpoint=dict(
        type='CheckpointHook', interval=1, max_keep_ckpts=2, backend_args=dict(backend='atomic')
    ),
    visualization=dict(type='DetVisualizationHook'),
    lr=dict(type='StageLRHook'),
    load=dict(type='SafeCheckpointLoadHook'),
    acceleration=dict(type='MLLocNetAccelerationHook'),
    cache=dict(type='CacheHook', features=False),
    output=dict(type='OutputHook'),
)
visualizer = dict(
    type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')], name='visualizer'
)
log_processor = dict(type='LogProcessor', window_size=100)
env_cfg = dict(dist_cfg=dict(backend='nccl'))
# Each phase leaves the other's heads without gradients.
find_unused_parameters = True
randomness = dict(seed=0)

test_cfg = dict(type='TestLoop')
tta_model = dict(type='RegionTTAModel')
