"""Moving points along a model's probability flow."""
