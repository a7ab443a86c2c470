"""`truetune verify`: whether an endpoint behaves as the run that it is meant to serve."""
