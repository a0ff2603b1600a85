"""The checks that read tensors. Each runs in a child process, so that the daemon stays small."""
