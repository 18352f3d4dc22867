"""What a runtime reports about its transfers: statistics, log events and trace spans."""
