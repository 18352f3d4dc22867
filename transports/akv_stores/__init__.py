"""akv's stores: a directory, Redis or Valkey, and S3."""
