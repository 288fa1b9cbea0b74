"""The decompositions that are written here, in a file for each family of operators."""
