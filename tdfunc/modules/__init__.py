"""Ordinary torch modules as pure functions of their parameters, and ensembles of them."""
