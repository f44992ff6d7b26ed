"""How far a Recipe has scaled down a weight's seeded values."""

from __future__ import annotations

import math

from ..core import Matrix


def share_left(w: Matrix, full_scale: float | None) -> float | None:
    """The share of `full_scale` that a weight's seeded values have, if a Recipe can have left it.

    A Recipe lowers them in 100 equal stairs, so any other share has another cause.
    """
    if w.base.scale is None or not full_scale:
        return None
    share = w.base.scale / full_scale
    # In 400ths, a stair of softening is 3 high, and one of fading 4.
    fall = round(400 * (1 - share)) if 0 <= share < 2 else -1
    is_stair = fall >= 0 and (fall % 4 == 0 or (fall % 3 == 0 and fall <= 300))
    stair = 1 - fall / 400
    return stair if is_stair and math.isclose(share, stair, rel_tol=1e-5) else None
