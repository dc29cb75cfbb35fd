"""Callbacks for trainers. Each module imports its trainer, so import only the one that you use."""
