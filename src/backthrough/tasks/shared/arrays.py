"""These name the arrays that tasks pass around. Cases run along the first axis, and categories the second."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Codes = NDArray[np.bool_]
Floats = NDArray[np.float64]
Logits = NDArray[np.float32]
