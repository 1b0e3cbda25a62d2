"""diffusers: its models, its pipelines and a scheduler for them."""
