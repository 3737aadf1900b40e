"""What a traced program is: buffers, steps, loops and branches. It can be printed, checked and replayed."""
