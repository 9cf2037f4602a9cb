"""The order of the steps of a region, and the place of each value in memory."""
