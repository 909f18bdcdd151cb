"""Measures errors in ULP over many inputs, for the tests and the accuracy benchmark."""
