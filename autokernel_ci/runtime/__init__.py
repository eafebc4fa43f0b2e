"""What production imports: bindings, kernel loading and `apply`."""
