"""Running models: binding inputs, choosing a compiled plan, state and the code cache."""
