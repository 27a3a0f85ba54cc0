"""The runtimes that execute the branches of a bundle. `factory.create_backend` selects one."""
