"""The store: a folder whose manifest names the files of one tree. Replacing the manifest is what commits."""
