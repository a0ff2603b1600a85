"""What `pull`, `resume` and `export` share: choosing a checkpoint, and putting its files on a disk."""
