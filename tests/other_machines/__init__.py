"""What `make test-arm` and `make test-windows` run beside some of the ordinary tests."""
