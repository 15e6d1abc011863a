"""Training frameworks and schedulers. Each module imports its framework only when it is itself imported."""
