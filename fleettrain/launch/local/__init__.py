"""Running a job's processes on this host."""
