"""Keras scripts that the tests run on each backend, with plain `fit` as their oracle."""
