"""Fine-tuning of pretrained networks."""
