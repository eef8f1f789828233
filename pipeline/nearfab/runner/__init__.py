"""Run folders, and running whatever stages are missing or stale. It names no stage."""
