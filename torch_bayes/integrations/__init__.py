"""Callbacks for Lightning and the Hugging Face Trainer. Each module imports its own framework."""
