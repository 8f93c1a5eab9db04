"""Measures of doubt, calibration and abstention, for any kind of model."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
