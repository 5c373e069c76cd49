"""ms-swift puts a plugin's folder first on `sys.path`, so this one holds no module that could hide another."""
