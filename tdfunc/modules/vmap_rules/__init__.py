"""Stand-ins for those of torch's layers that are wrong, slow or missing under `vmap` and `grad`."""
