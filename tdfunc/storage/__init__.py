"""File-backed leaves, the store, and other formats.

A store is a folder whose manifest describes one tree and names the files of its arrays. Replacing the manifest commits.
"""
