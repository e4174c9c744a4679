"""Tables of trials: a grid, the rounds of a search, and the variants of a comparison."""
