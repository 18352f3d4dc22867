"""What a cache is and who may touch its pages: layouts, scopes, leases and the page pool."""
