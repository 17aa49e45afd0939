"""The margin, the logs' support, acceptance and diagnostics."""
