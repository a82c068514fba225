"""Read `X`, `y` and `sample_weight` from the formats of every supported library."""
