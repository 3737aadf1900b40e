"""The tree classes and their pure methods, with a file for each group of methods."""
