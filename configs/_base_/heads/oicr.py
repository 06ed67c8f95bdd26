head = dict(type='RefinementHead', selector=dict(type='TopSelector'))
