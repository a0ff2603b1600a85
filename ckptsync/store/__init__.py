"""Where a run is kept, and the child process that moves its bytes."""
