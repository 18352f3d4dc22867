"""`akv bench`: measuring akv beside bare NIXL on an operator's own hardware."""
