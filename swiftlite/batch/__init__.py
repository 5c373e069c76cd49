"""A resumable run over a dataset, and its result file."""
