"""What every kind of transfer shares: the caller's handle, its leases, and its outcome."""
