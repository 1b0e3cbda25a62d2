"""The report on whether to trust a model's samples."""
