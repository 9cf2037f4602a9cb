"""What models from scikit-learn and its kin need: trees, strings and maps."""
