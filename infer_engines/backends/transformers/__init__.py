"""`model.generate`, for the models and searches that the native backend cannot run."""
