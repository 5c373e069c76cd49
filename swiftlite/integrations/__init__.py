"""One folder for each framework whose generation `attach` takes over."""
