"""Fast paths for each device, and the start-up check that compares them with their reference implementations."""
