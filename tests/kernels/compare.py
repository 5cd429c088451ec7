def relative_error(actual, expected):
    """NaN in `actual` gives NaN, which passes no bound."""
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()
