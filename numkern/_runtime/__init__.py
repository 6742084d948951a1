"""What both back ends need in order to compile on first use."""
