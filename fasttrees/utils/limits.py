"""Input size limits."""

MAX_ROWS = 2**31 - 1
MAX_FEATURES = 1_000_000
MAX_CLASSES = 10_000
MAX_CATEGORIES = 100_000_000  # per column
MAX_MODEL_BYTES = 2**36  # applies to a model file and to its decompressed arrays
MAX_DENSIFIED_ENTRIES = 2**33  # rows * columns of a sparse matrix that is binned to dense bytes
MAX_SHAP_VALUES = 2**31  # per call; 16 GB of float64
MAX_MAGNITUDE = 1e100  # of targets and sample weights, so that weighted squares stay finite


def check_limit(amount: float, limit: float, description: str) -> None:
    """Raise ValueError if `amount` exceeds `limit`. `description` names what is counted."""
    if amount > limit:
        raise ValueError(f"Got {amount:,} {description}, but the limit is {limit:,}.")
