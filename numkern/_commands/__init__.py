"""The commands of `python -m numkern`, and the cases that they and the tests run."""
