"""Where code and weights are kept: in memory, in the cache, and in the files beside a model."""
