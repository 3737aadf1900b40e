"""Tensorclasses: trees whose keys are the typed fields of a class."""
