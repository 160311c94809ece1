def clip_value(value: float, low: float, high: float) -> float:
    """`np.clip` for one Python float, at a small fraction of its cost."""
    return low if value < low else high if value > high else value
