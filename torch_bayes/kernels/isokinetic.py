"""The numbers of MCLMC's kick and refreshment, which torch and compiled code both use."""

import math


def turn(reach: float, cosine: float) -> tuple[float, float, float]:
    """For the kick u ← a·e + b·u, with ``reach`` δ and ``cosine`` u·e: a, b and ΔK/(d − 1)."""
    cosine = min(max(cosine, -1.0), 1.0)
    lost = -math.expm1(-reach)  # 1 − ζ
    # Half of 1 + c + (1 − c)·ζ², which is the length of u before it is normalised, less 1.
    change = max((1 - cosine) * math.expm1(-2 * reach) / 2, 1e-15 - 1)
    along = lost * (2 - lost + cosine * lost) / (2 + 2 * change)
    return along, (1 - lost) / (1 + change), reach + math.log1p(change)
