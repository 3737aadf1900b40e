"""What a tree holds besides tensors and children: constants, columns and ragged rows."""
