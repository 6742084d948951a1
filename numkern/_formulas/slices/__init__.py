"""The stages of the ops on slices."""
