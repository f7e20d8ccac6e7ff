"""One module for each `spot` command, with `run(program, arguments)`.

A command imports JAX only after validating its arguments, and fails by raising `SpotError`.
"""
