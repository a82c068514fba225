"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

UInt8Array = NDArray[np.uint8]
Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
Int64Array = NDArray[np.int64]
RecordArray = NDArray[Any]  # an array with a structured dtype
Record = Any  # one element of a RecordArray; kernels access its fields as attributes
LeafIndexArray = NDArray[np.int32]  # (n_trees, n_rows): node index of each row's leaf in each tree
