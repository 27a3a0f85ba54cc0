"""Request parameters, forms, view models and API responses."""
