"""A job as a script or manifest for a cluster's scheduler."""
