"""A trained model in the formats of other runtimes. Each export is loaded again there, and compared."""
