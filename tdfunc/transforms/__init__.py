"""Pure functions of trees: map, vmap, autodiff, scan, partition, ravel and pack."""
