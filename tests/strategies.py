import torch
from hypothesis import strategies as st


@st.composite
def boxes(draw, low=0.0, high=100.0, min_side=0.5, max_count=6):
    corner, side = st.floats(low, high, width=32), st.floats(min_side, high, width=32)
    rows = draw(st.lists(st.tuples(corner, corner, side, side), min_size=1, max_size=max_count))
    return torch.tensor([[x, y, x + w, y + h] for x, y, w, h in rows])


def random_tensor(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
