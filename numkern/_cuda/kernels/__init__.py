"""What differs from device to device: scans, row gathers and blocked solves."""
