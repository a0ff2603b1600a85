"""Folders and S3, where an upload goes straight to its path and a listing gives no hash."""
