"""The CPU back end, which compiles formulas as vector code and runs them on threads."""
