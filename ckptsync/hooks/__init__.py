"""What the user has asked for beside the checkpoints: attached files, --on-good and --delete-local."""
