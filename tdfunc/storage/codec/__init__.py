"""Between a tree and its stored form: a description in JSON, and arrays of bytes."""
